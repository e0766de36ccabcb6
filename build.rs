//! Compiles the socket hooks for the kernel's BPF machine. The daemon embeds the result.

use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/datapath/bpf/hooks.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let target = if env::var("CARGO_CFG_TARGET_ENDIAN")? == "big" { "bpfeb" } else { "bpfel" };
    // The kernel needs the types that `-g` records. Without the directory in them, the build is reproducible.
    let options =
        ["-target", target, "-mcpu=v2", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-c", SOURCE, "-o"];
    let status = Command::new(&clang).args(options).arg(Path::new(&env::var("OUT_DIR")?).join("hooks.o")).status();
    match status {
        Ok(status) if status.success() => {}
        Ok(_) => println!("cargo::error={clang} could not compile {SOURCE}"),
        Err(error) => println!("cargo::error=Cannot run {clang}: {error}. Install clang, or set CLANG to its path"),
    }
    Ok(())
}
