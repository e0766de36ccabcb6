fn main() -> std::process::ExitCode {
    kuryr::runtime::main(kuryr::config::load_daemon(std::env::args_os()))
}
