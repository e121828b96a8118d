//! Decides what to compile, from the manifest, the `PRIME_KERNELS*` variables and the toolkit at hand.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

use crate::manifest::{Arch, BuiltKernel, Kernel, Manifest, Version};
use crate::toolkit::{SitePackages, Toolkit, output};
use crate::{Result, flag, setting};

/// One run of nvcc.
pub struct Unit {
    pub source: PathBuf,
    pub archs: Vec<Arch>,
    pub includes: Vec<PathBuf>,
}

impl Unit {
    /// CUTLASS's kernels take minutes and up to 8 GiB a source, so one job compiles them all, in turn.
    pub fn is_heavy(&self) -> bool {
        ["csrc/gemm/sm100", "tests/stand_in/cutlass"].iter().any(|folder| self.source.starts_with(folder))
    }
}

#[derive(Default)]
pub struct Selection {
    pub kernels: BTreeMap<String, BuiltKernel>,
    pub units: Vec<Unit>,
    pub emulators: bool,
}

impl Selection {
    pub fn from_environment(
        manifest: &Manifest,
        site: &SitePackages,
        toolkit: Option<&Toolkit>,
    ) -> Result<Self> {
        let required = flag("PRIME_KERNELS_REQUIRE");
        let targets = manifest.targets_for(wanted_gpus()?.as_deref())?;
        let mut selection = Self { emulators: flag("PRIME_KERNELS_TWINS"), ..Self::default() };
        for (name, kernel) in wanted_kernels(manifest)? {
            // It cannot run where a kernel that it requires had to be skipped.
            let others = kernel.requires.iter().filter_map(|name| manifest.kernels.get(name));
            let dependencies: BTreeSet<_> =
                others.chain([kernel]).flat_map(|kernel| &kernel.dependencies).collect();
            let includes: Option<Vec<_>> =
                dependencies.iter().map(|name| site.find(manifest.dependencies.get(*name)?)).collect();
            let mut built = BuiltKernel::default();
            for target in &targets {
                let obstacle = match toolkit {
                    None => "nvcc was not found".into(),
                    Some(toolkit) if toolkit.version < target.oldest_cuda => {
                        format!("it needs CUDA {}, and nvcc is {}", target.oldest_cuda, toolkit.version)
                    }
                    _ if includes.is_none() => format!("it needs the headers of {dependencies:?}"),
                    _ => {
                        built.archs.push(target.name);
                        continue;
                    }
                };
                let message = format!("{name} cannot be built for {}: {obstacle}", target.name);
                if required {
                    return Err(format!("{message} (PRIME_KERNELS_REQUIRE is set)").into());
                }
                println!("cargo::warning={message}");
                built.skipped.insert(target.name.to_string(), obstacle);
            }
            selection.add_units(kernel, &built.archs, &includes.unwrap_or_default());
            selection.kernels.insert(name.clone(), built);
        }
        // Started last, the heavy ones would leave the other cores idle.
        selection.units.sort_by_key(|unit| !unit.is_heavy());
        Ok(selection)
    }

    fn add_units(&mut self, kernel: &Kernel, archs: &[Arch], includes: &[PathBuf]) {
        for &arch in archs {
            let specific = kernel.on.get(&arch).into_iter();
            let specific = specific.flat_map(|specific| {
                let for_tests = specific.emulators.iter().chain(&specific.references);
                specific.sources.iter().chain(for_tests.filter(|_| self.emulators))
            });
            for source in specific.chain(&kernel.sources) {
                match self.units.iter_mut().find(|unit| unit.source == *source) {
                    Some(unit) if unit.archs.contains(&arch) => {}
                    Some(unit) => unit.archs.push(arch),
                    None => self.units.push(Unit {
                        source: source.clone(),
                        archs: vec![arch],
                        includes: includes.to_vec(),
                    }),
                }
            }
        }
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';', ' ', '\n']).filter(|item| !item.is_empty())
}

fn wanted_kernels(manifest: &Manifest) -> Result<Vec<(&String, &Kernel)>> {
    let list = setting("PRIME_KERNELS").unwrap_or_default();
    if items(&list).next().is_none() {
        return Ok(manifest.kernels.iter().collect());
    }
    let unknown =
        |name| format!("PRIME_KERNELS names {name:?}, but the kernels are {:?}", manifest.kernels.keys());
    let mut names = Vec::new();
    for name in items(&list) {
        let kernel = manifest.kernels.get(name).ok_or_else(|| unknown(name))?;
        names.extend(kernel.requires.iter().map(String::as_str).chain([name]));
    }
    Ok(manifest.kernels.iter().filter(|(name, _)| names.contains(&name.as_str())).collect())
}

/// The compute capabilities to build for, or `None` for all that the manifest has.
fn wanted_gpus() -> Result<Option<Vec<Version>>> {
    let list = match setting("PRIME_KERNELS_ARCH").as_deref() {
        None => return Ok(None),
        Some("none") => String::new(),
        Some("native") => {
            output(Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]))
                .unwrap_or_else(|error| {
                    println!("cargo::warning=building for the CPU alone, as no GPU was found: {error}");
                    String::new()
                })
        }
        Some(list) => list.to_owned(),
    };
    let archs = items(&list).map(|item| item.parse::<Arch>().map(|arch| arch.version));
    let versions = archs.collect::<std::result::Result<_, _>>();
    Ok(Some(versions.map_err(|error| format!("PRIME_KERNELS_ARCH takes native, none or a list: {error}"))?))
}
