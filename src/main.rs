/// A call is mostly small allocations, which the system's allocator makes much more slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tallybox::cli::main()
}
