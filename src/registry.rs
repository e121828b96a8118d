//! Records which kernels this build holds, and decides whether and how a given GPU can run them.
//!
//! Here a "kernel" is an entry of kernels.toml, such as `nvfp4_moe`: a set of ops that are built together.

use std::sync::LazyLock;

use crate::error::{Error, Result};
use crate::manifest::{Arch, BuildRecord, BuiltKernel, HOPPER, Manifest, Version};

/// The environment variable that forces a [`GpuPath`].
const BACKEND_VARIABLE: &str = "PRIME_KERNELS_BACKEND";

/// The family of GEMM kernels that a GPU runs. `Sm80` is the portable path, for any GPU from Ampere on, and
/// `Sm90` is Hopper's. The last three are for Blackwell: their code has run in an interpreter, but not on the
/// chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPath {
    Sm80,
    Sm90,
    Sm100,
    Sm110,
    Sm120,
}

impl GpuPath {
    pub const COUNT: usize = Self::Sm120 as usize + 1;

    fn of_target(arch: Arch) -> Self {
        match arch.version.0 {
            9 => Self::Sm90,
            10 => Self::Sm100,
            11 => Self::Sm110,
            12 => Self::Sm120,
            _ => Self::Sm80,
        }
    }

    pub fn name(self) -> &'static str {
        ["sm80", "sm90", "sm100", "sm110", "sm120"][self as usize]
    }

    pub fn has_run_on_hardware(self) -> bool {
        matches!(self, Self::Sm80 | Self::Sm90)
    }
}

#[derive(Debug)]
pub struct Registry {
    /// Every kernel and architecture that the project can build, from kernels.toml.
    pub manifest: Manifest,
    /// The kernels and architectures that the build script did compile.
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

    /// Returns the name of a kernel that lists `op`. Several kernels may list one op, and a kernel that was
    /// built is preferred.
    pub fn owner(&self, op: &str) -> &str {
        let owners =
            self.manifest.kernels.iter().filter(|(_, kernel)| kernel.ops.iter().any(|listed| listed == op));
        owners
            .map(|(name, _)| name)
            .max_by_key(|name| self.build.kernels.contains_key(*name))
            .map_or("this op", String::as_str)
    }

    pub fn has_op(&self, op: &str) -> bool {
        self.build.kernels.contains_key(self.owner(op))
    }

    /// Returns the path that `kernel` takes on a GPU of compute capability `gpu`, whose driver supports the
    /// CUDA version `driver`. If the kernel cannot run there, the error says why and what to do.
    pub fn gpu_path(&self, kernel: &str, gpu: Version, driver: Version) -> Result<GpuPath> {
        let forced = std::env::var_os(BACKEND_VARIABLE).unwrap_or_default();
        self.choose(kernel, gpu, driver, &forced.to_string_lossy())
    }

    /// Implements [`Self::gpu_path`]. `forced` is the value of `PRIME_KERNELS_BACKEND`, or empty if that is
    /// unset.
    fn choose(&self, kernel: &str, gpu: Version, driver: Version, forced: &str) -> Result<GpuPath> {
        let built = self.built(kernel)?;
        let Some(&arch) = built.archs.iter().filter(|arch| arch.runs_on(gpu)).max_by_key(|arch| arch.version)
        else {
            return Err(Error::Unavailable(self.why_no_code(kernel, built, gpu)));
        };
        if let Some(Version(major, _)) = self.build.cuda.filter(|cuda| driver.0 < cuda.0) {
            return Err(Error::Unavailable(format!(
                "The NVIDIA driver supports CUDA {driver}, and this build needs CUDA {major}: \
                 update the driver, or reinstall with NVCC set to a toolkit that the driver supports."
            )));
        }
        let native = GpuPath::of_target(arch);
        if forced.is_empty() {
            return Ok(native);
        }
        // Any GPU can be forced onto the portable path. Hopper can also be forced onto sm_120's path, if the
        // build has the emulator that stands in for that chip's block-scaled instruction.
        let mut choices = vec![GpuPath::Sm80, native];
        choices.dedup();
        if self.build.emulators && arch.version == HOPPER {
            choices.push(GpuPath::Sm120);
        }
        choices.iter().copied().find(|path| path.name() == forced).ok_or_else(|| {
            let names = choices.iter().map(|path| path.name()).collect::<Vec<_>>().join(", ");
            Error::argument(
                BACKEND_VARIABLE,
                format!("be {names} or unset on this GPU and build"),
                format!("{forced:?}"),
            )
        })
    }

    fn why_no_code(&self, kernel: &str, built: &BuiltKernel, gpu: Version) -> String {
        let Some(target) = self.manifest.target_for(gpu) else {
            return format!(
                "This GPU has compute capability {gpu}, which is too old for {kernel}: \
                 use an Ampere or later GPU, or the CPU."
            );
        };
        let arch = target.name;
        match built.skipped.get(&arch.to_string()) {
            Some(cause) => format!(
                "{kernel} was not compiled for this GPU ({arch}) because {cause}: \
                 reinstall with NVCC unset and pip's build isolation on, so that pip fetches the build tools."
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
        let record = format!("cuda = '13.0'\nemulators = false\n[kernels]\n{kernel}");
        Registry { manifest: Manifest::parse().unwrap(), build: toml::from_str(&record).unwrap() }
    }

    fn with_archs(archs: &str) -> Registry {
        registry(&format!(
            "nvfp4_moe = {{ archs = [{archs}], skipped = {{ '12.0f' = 'nvcc was not found' }} }}"
        ))
    }

    const ALL: &str = "'8.0', '9.0a', '10.0f', '11.0a', '12.0f'";

    #[test]
    fn each_gpu_gets_its_own_path_and_an_unknown_one_the_portable_ptx() {
        let cases = [
            ((7, 5), None),
            ((8, 0), Some("sm80")),
            ((8, 6), Some("sm80")),
            ((8, 9), Some("sm80")),
            ((9, 0), Some("sm90")),
            ((10, 0), Some("sm100")),
            ((10, 3), Some("sm100")),
            ((11, 0), Some("sm110")),
            ((12, 0), Some("sm120")),
            ((12, 1), Some("sm120")),
            ((14, 2), Some("sm80")),
        ];
        for ((major, minor), want) in cases {
            let path = |archs, forced| {
                with_archs(archs)
                    .choose("nvfp4_moe", Version(major, minor), DRIVER, forced)
                    .ok()
                    .map(GpuPath::name)
            };
            assert_eq!(path(ALL, ""), want);
            assert_eq!(path(ALL, want.unwrap_or_default()), want);
            assert_eq!(path(ALL, "sm80"), want.and(Some("sm80")));
            assert_eq!(path("'8.0'", ""), want.and(Some("sm80")));
        }
    }

    #[test]
    fn emulators_run_only_on_hopper_and_only_when_forced() {
        let mut registry = with_archs(ALL);
        assert!(registry.choose("nvfp4_moe", HOPPER, DRIVER, "sm120").is_err());
        registry.build.emulators = true;
        let path = |gpu, forced| registry.choose("nvfp4_moe", gpu, DRIVER, forced).ok();
        assert_eq!(path(HOPPER, "sm120"), Some(GpuPath::Sm120));
        assert_eq!(path(HOPPER, ""), Some(GpuPath::Sm90));
        assert_eq!(path(HOPPER, "sm100"), None);
        assert_eq!(path(Version(10, 0), "sm120"), None);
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
