fn main() -> std::process::ExitCode {
    kuryr::cni::shim::main()
}
