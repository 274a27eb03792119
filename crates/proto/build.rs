//! Compiles the protocol with protox, so that building needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    const ROOT: &str = "../../proto";
    println!("cargo::rerun-if-changed={ROOT}");
    let mut files = Vec::new();
    for package in ["thimble/v1", "thimble/internal/v1"] {
        for entry in fs::read_dir(format!("{ROOT}/{package}"))? {
            files.push(entry?.path());
        }
    }
    files.sort();
    let descriptors = protox::compile(files, [ROOT])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names().bytes(["."]).btree_map(["."]);
    tonic_prost_build::configure()
        .codec_path("crate::codec::BoundedCodec")
        .compile_fds_with_config(descriptors, messages)?;
    Ok(())
}
