//! What this build holds, and whether a given GPU can run it.

use std::sync::LazyLock;

use crate::error::{Error, Result};
use crate::manifest::{BuildRecord, BuiltKernel, HOPPER, Manifest, Version};

const BACKEND_VARIABLE: &str = "PRIME_KERNELS_BACKEND";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPath {
    Sm80,
    Sm90,
}

#[derive(Debug)]
pub struct Registry {
    pub manifest: Manifest,
    pub build: BuildRecord,
}

impl Registry {
    pub fn get() -> Result<&'static Self> {
        static REGISTRY: LazyLock<Result<Registry>> = LazyLock::new(|| {
            let unreadable = |error| Error::system("reading the kernel manifest", error);
            let record = include_str!(concat!(env!("OUT_DIR"), "/build_record.toml"));
            Ok(Registry {
                manifest: Manifest::parse().map_err(unreadable)?,
                build: toml::from_str(record).map_err(unreadable)?,
            })
        });
        REGISTRY.as_ref().map_err(Error::clone)
    }

    pub fn built(&self, kernel: &str) -> Result<&BuiltKernel> {
        self.build.kernels.get(kernel).ok_or_else(|| {
            Error::Unavailable(format!("This build leaves out {kernel}: reinstall with PRIME_KERNELS unset."))
        })
    }

    /// A kernel that has this op: one that was built, if there is any.
    pub fn owner(&self, op: &str) -> &str {
        let owners =
            self.manifest.kernels.iter().filter(|(_, kernel)| kernel.ops.iter().any(|own| own == op));
        owners
            .map(|(name, _)| name)
            .max_by_key(|name| self.build.kernels.contains_key(*name))
            .map_or("this op", String::as_str)
    }

    /// The path that `kernel` takes on a GPU of this capability, whose driver supports CUDA `driver`.
    pub fn gpu_path(&self, kernel: &str, gpu: Version, driver: Version) -> Result<GpuPath> {
        let forced = std::env::var_os(BACKEND_VARIABLE).unwrap_or_default();
        self.choose(kernel, gpu, driver, &forced.to_string_lossy())
    }

    fn choose(&self, kernel: &str, gpu: Version, driver: Version, forced: &str) -> Result<GpuPath> {
        let built = self.built(kernel)?;
        if !built.archs.iter().any(|arch| arch.runs_on(gpu)) {
            return Err(Error::Unavailable(self.why_no_code(kernel, built, gpu)));
        }
        if let Some(Version(major, _)) = self.build.cuda.filter(|cuda| driver.0 < cuda.0) {
            return Err(Error::Unavailable(format!(
                "The NVIDIA driver supports CUDA {driver}, and this build needs CUDA {major}: update the driver."
            )));
        }
        let tuned = gpu == HOPPER && built.archs.iter().any(|arch| arch.version == HOPPER);
        match forced {
            "" | "sm90" if tuned => Ok(GpuPath::Sm90),
            "" | "sm80" => Ok(GpuPath::Sm80),
            _ => {
                let choices =
                    if tuned { "be sm80, sm90 or unset" } else { "be sm80 or unset on this GPU and build" };
                Err(Error::argument(BACKEND_VARIABLE, choices, format!("{forced:?}")))
            }
        }
    }

    fn why_no_code(&self, kernel: &str, built: &BuiltKernel, gpu: Version) -> String {
        let Some(target) = self.manifest.kernels.get(kernel).and_then(|kernel| kernel.target_for(gpu)) else {
            return format!(
                "This GPU has compute capability {gpu}, which is too old for {kernel}: \
                 use an Ampere or later GPU, or the CPU."
            );
        };
        let arch = target.name;
        match built.skipped.get(&arch.to_string()) {
            Some(cause) => format!(
                "{kernel} was not compiled for this GPU ({arch}) because {cause}: \
                 reinstall with pip's build isolation on, which brings the build requirements."
            ),
            None => {
                format!("{kernel} was not compiled for this GPU: reinstall with PRIME_KERNELS_ARCH={arch}.")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRIVER: Version = Version(13, 0);

    fn registry(kernel: &str) -> Registry {
        let record = format!("cuda = '13.0'\n[kernels]\n{kernel}");
        Registry { manifest: Manifest::parse().unwrap(), build: toml::from_str(&record).unwrap() }
    }

    fn with_archs(archs: &str) -> Registry {
        registry(&format!(
            "nvfp4_moe = {{ archs = [{archs}], skipped = {{ '12.0f' = 'nvcc was not found' }} }}"
        ))
    }

    #[test]
    fn hopper_alone_gets_the_tuned_path() {
        let both = with_archs("'8.0', '9.0a'");
        let path =
            |registry: &Registry, gpu, forced| registry.choose("nvfp4_moe", gpu, DRIVER, forced).unwrap();
        assert_eq!(path(&both, HOPPER, ""), GpuPath::Sm90);
        assert_eq!(path(&both, HOPPER, "sm80"), GpuPath::Sm80);
        assert_eq!(path(&with_archs("'8.0'"), HOPPER, ""), GpuPath::Sm80);
        for gpu in [Version(8, 0), Version(8, 9), Version(10, 0), Version(14, 2)] {
            assert_eq!(path(&both, gpu, ""), GpuPath::Sm80);
        }
    }

    #[test]
    fn each_refusal_names_its_cause_and_cure() {
        let hopper = with_archs("'9.0a'");
        let cases = [
            (&hopper, Version(7, 5), DRIVER, "", ["7.5", "Ampere"]),
            (&hopper, Version(8, 6), DRIVER, "", ["not compiled", "PRIME_KERNELS_ARCH=8.0"]),
            (&hopper, Version(12, 0), DRIVER, "", ["nvcc was not found", "reinstall"]),
            (&hopper, HOPPER, Version(12, 8), "", ["CUDA 12.8", "update the driver"]),
            (&hopper, HOPPER, DRIVER, "hopper", ["PRIME_KERNELS_BACKEND", "\"hopper\""]),
            (&with_archs("'8.0'"), Version(8, 0), DRIVER, "sm90", ["sm80 or unset", "\"sm90\""]),
            (&registry(""), HOPPER, DRIVER, "", ["leaves out nvfp4_moe", "PRIME_KERNELS unset"]),
        ];
        for (registry, gpu, driver, forced, phrases) in cases {
            let message = registry.choose("nvfp4_moe", gpu, driver, forced).unwrap_err().to_string();
            assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
        }
    }
}
