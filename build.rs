//! Compiles `proto/` with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const ROOTS: [&str; 3] = [
    "tallybox/v1/service.proto",
    "tallybox/v1/errors.proto",
    "envoy/service/ratelimit/v3/rls.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    // Source info carries the comments that reflection serves.
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files(ROOTS)?;
    fs::write(
        out.join("descriptors.bin"),
        compiler.encode_file_descriptor_set(),
    )?;

    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .bytes(".")
        .include_file("packages.rs")
        .compile_fds(compiler.file_descriptor_set())?;

    let server = out.join("server");
    fs::create_dir_all(&server)?;
    tonic_prost_build::configure()
        .build_client(false)
        .use_arc_self(true)
        .codec_path("crate::rpc::codec::CountingCodec")
        .extern_path(".tallybox.v1", "crate::pb")
        .extern_path(".envoy", "crate::pb::envoy")
        .out_dir(server)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
