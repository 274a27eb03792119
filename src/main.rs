fn main() -> std::process::ExitCode {
    thimble::cli::main()
}
