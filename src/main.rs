/// The system's allocator hands each piece of a transfer back to the kernel, and faults it in again for the next.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    thimble::cli::main()
}
