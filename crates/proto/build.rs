//! Compiles the protocol with protox, so that building needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_types::DescriptorProto;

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
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    let public = descriptors.file.iter().filter(|file| file.package() == "thimble.v1");
    let public_messages = public.flat_map(|file| &file.message_type);
    let addressed_impls: String = public_messages.filter_map(implement_addressed).collect();
    fs::write(out.join("addressed.rs"), addressed_impls)?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names().bytes(["."]).btree_map(["."]);
    tonic_prost_build::configure()
        .codec_path("crate::codec::BoundedCodec")
        .compile_fds_with_config(descriptors, messages)?;
    Ok(())
}

/// The source code that implements `Addressed`, if the message is a request that names a tenant and a thread.
fn implement_addressed(message: &DescriptorProto) -> Option<String> {
    let name = message.name();
    let has = |field: &str| message.field.iter().any(|own| own.name() == field);
    let is_request = name.ends_with("Request") || name == "SessionRef";
    if !is_request || !has("tenant") || !has("thread") {
        return None;
    }
    let options = if has("options") { "self.options.as_ref()" } else { "None" };
    let clear_options = if has("options") { "self.options = None;" } else { "" };
    Some(format!(
        "impl Addressed for crate::v1::{name} {{
            fn address(&self) -> Address<'_> {{
                Address {{ tenant: &self.tenant, thread: &self.thread, options: {options} }}
            }}

            fn clear_address(&mut self) {{
                self.tenant.clear();
                self.thread.clear();
                {clear_options}
            }}
        }}"
    ))
}
