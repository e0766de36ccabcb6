fn main() -> std::process::ExitCode {
    kuryr::cli::main()
}
