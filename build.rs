//! Builds the device code that kernels.toml lists, and the Rust bindings to it.

#[path = "src/manifest.rs"]
#[allow(dead_code)]
mod manifest;
#[path = "build/selection.rs"]
mod selection;
#[path = "build/toolkit.rs"]
mod toolkit;

use std::path::{Path, PathBuf};
use std::{env, fs};

use rayon::prelude::*;

use manifest::{BuildRecord, Manifest};
use selection::Selection;
use toolkit::{OWN_INCLUDES, SitePackages, Toolkit};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() {
    if let Err(error) = build() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

fn build() -> Result<()> {
    OWN_INCLUDES.iter().for_each(|folder| println!("cargo::rerun-if-changed={folder}"));
    println!("cargo::rerun-if-changed=kernels.toml");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let manifest = Manifest::parse()?;
    let site = SitePackages::locate()?;
    generate_bindings(&site, &out_dir)?;

    let toolkit = Toolkit::locate(&site)?;
    let Selection { kernels, units, emulators } =
        Selection::from_environment(&manifest, &site, toolkit.as_ref())?;
    if let Some(toolkit) = toolkit.as_ref().filter(|_| !units.is_empty()) {
        // Each of cargo's jobs takes the next batch when it is free, since their times differ a hundredfold.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(env::var("NUM_JOBS")?.parse()?).build()?;
        let batches = units.chunk_by(|one, next| one.is_heavy() && next.is_heavy());
        let compiled =
            batches.par_bridge().flatten_iter().map(|unit| toolkit.compile(unit, &manifest.flags, &out_dir));
        let mut objects = pool.install(|| compiled.collect::<Result<Vec<_>>>())?;
        objects.sort();
        toolkit.link(&objects, &out_dir)?;
        // The tests run this PTX in an interpreter.
        let folders = env::join_paths(objects.iter().map(|object| object.with_extension("ptx")))?;
        println!("cargo::rustc-env=PRIME_KERNELS_PTX={}", folders.display());
    }
    for header in fs::read_dir("csrc/abi")? {
        println!("cargo::rustc-check-cfg=cfg({})", launchers(&header?.path())?.join(","));
    }
    for unit in &units {
        unit.source.parent().inspect(|folder| println!("cargo::rerun-if-changed={}", folder.display()));
        launchers(&unit.source)?.iter().for_each(|launcher| println!("cargo::rustc-cfg={launcher}"));
    }
    // tests/stand_in links to the sources that only such a build has.
    println!("cargo::rustc-check-cfg=cfg(twins)");
    if emulators {
        println!("cargo::rustc-cfg=twins");
    }
    let record = BuildRecord { cuda: toolkit.map(|toolkit| toolkit.version), emulators, kernels };
    Ok(fs::write(out_dir.join("build_record.toml"), toml::to_string(&record)?)?)
}

/// The `pk_` functions that a file declares or defines.
fn launchers(file: &Path) -> Result<Vec<String>> {
    let text = fs::read_to_string(file)?;
    let names = text.lines().filter_map(|line| line.split_once('(')?.0.rsplit(' ').next());
    Ok(names.filter(|name| name.starts_with("pk_")).map(String::from).collect())
}

fn flag(name: &str) -> bool {
    setting(name).is_some_and(|value| value != "0")
}

/// An environment variable that the build depends on. Empty counts as unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn generate_bindings(site: &SitePackages, out_dir: &Path) -> Result<()> {
    let libclang = site.find("clang/native").ok_or(
        "libclang was not found: build with `pip install .` or `make`, which install the build requirements",
    )?;
    // SAFETY: no other thread has been started yet.
    unsafe { env::set_var("LIBCLANG_PATH", libclang) };
    // The libclang wheel has no stdint.h of its own.
    let compiler_headers =
        toolkit::output(cc::Build::new().try_get_compiler()?.to_command().arg("-print-file-name=include"))?;
    bindgen::builder()
        .header("csrc/abi.h")
        .clang_args(["-ffreestanding", "-I", compiler_headers.trim()])
        .allowlist_item("(Pk|PK_|pk_).*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate()?
        .write_to_file(out_dir.join("abi.rs"))?;
    Ok(())
}
