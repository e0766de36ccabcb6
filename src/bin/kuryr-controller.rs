fn main() -> std::process::ExitCode {
    kuryr::runtime::main(kuryr::config::load_controller(std::env::args_os()))
}
