//! The types that kernels.toml is parsed into, and the record of which kernels and architectures one build
//! compiled. The build script includes this file too.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const HOPPER: Version = Version(9, 0);

/// The major and minor number of a compute capability, or of a CUDA release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version(pub u32, pub u32);

/// A compiler target, such as `8.0`, `9.0a` or `10.0f`. With no suffix, its code also runs on every later
/// GPU. With `a`, it runs on that chip alone. With `f`, it also runs on later chips of the same major
/// version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Arch {
    pub version: Version,
    suffix: Option<char>,
}

impl Arch {
    pub fn runs_on(self, gpu: Version) -> bool {
        match self.suffix {
            None => gpu >= self.version,
            Some('f') => gpu >= self.version && gpu.0 == self.version.0,
            Some(_) => gpu == self.version,
        }
    }

    pub fn gencode(self) -> String {
        let name = self.to_string().replace('.', "");
        match self.suffix {
            None => format!("-gencode=arch=compute_{name},code=[sm_{name},compute_{name}]"),
            Some(_) => format!("-gencode=arch=compute_{name},code=sm_{name}"),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub flags: Vec<String>,
    pub archs: Vec<Target>,
    pub dependencies: BTreeMap<String, String>,
    pub kernels: BTreeMap<String, Kernel>,
}

impl Manifest {
    pub fn parse() -> Result<Self, toml::de::Error> {
        toml::from_str(include_str!("../kernels.toml"))
    }

    /// Returns the newest target whose code runs on a GPU of compute capability `gpu`.
    pub fn target_for(&self, gpu: Version) -> Option<&Target> {
        self.archs.iter().filter(|target| target.name.runs_on(gpu)).max_by_key(|target| target.name.version)
    }

    /// Returns the newest target for each of `gpus`, without repeats and in the manifest's order. `None` asks
    /// for every target.
    pub fn targets_for(&self, gpus: Option<&[Version]>) -> Result<Vec<&Target>, String> {
        let Some(gpus) = gpus else { return Ok(self.archs.iter().collect()) };
        let unserved = |gpu| {
            format!(
                "no architecture runs on compute capability {gpu}; PRIME_KERNELS_ARCH=none builds for the CPU"
            )
        };
        let wanted = gpus.iter().map(|&gpu| Ok(self.target_for(gpu).ok_or_else(|| unserved(gpu))?.name));
        let wanted = wanted.collect::<Result<Vec<_>, String>>()?;
        Ok(self.archs.iter().filter(|target| wanted.contains(&target.name)).collect())
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub name: Arch,
    pub oldest_cuda: Version,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kernel {
    pub description: String,
    pub ops: Vec<String>,
    #[serde(default)]
    pub requires: Vec<String>,
    #[serde(default)]
    pub dependencies: Vec<String>,
    pub sources: Vec<PathBuf>,
    #[serde(default)]
    pub on: BTreeMap<Arch, ArchSources>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArchSources {
    pub sources: Vec<PathBuf>,
    #[serde(default)]
    pub emulators: Vec<PathBuf>,
    #[serde(default)]
    pub references: Vec<PathBuf>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct BuildRecord {
    pub cuda: Option<Version>,
    pub emulators: bool,
    pub kernels: BTreeMap<String, BuiltKernel>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct BuiltKernel {
    pub archs: Vec<Arch>,
    /// Maps the name of each architecture that was asked for, but not compiled, to the reason.
    pub skipped: BTreeMap<String, String>,
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts =
            text.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        parts.map(|(major, minor)| Self(major, minor)).ok_or(format!("{text:?} is not a version such as 9.0"))
    }
}

impl FromStr for Arch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let version = text.strip_suffix(['a', 'f']).unwrap_or(text);
        Ok(Self { version: version.parse()?, suffix: text[version.len()..].chars().next() })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.version, self.suffix.map(String::from).unwrap_or_default())
    }
}

macro_rules! stored_as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}
stored_as_text!(Version, Arch);

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(gpus: &[Version]) -> Result<Vec<String>, String> {
        let manifest = Manifest::parse().unwrap();
        let targets = manifest.targets_for(Some(gpus))?;
        Ok(targets.iter().map(|target| target.name.to_string()).collect())
    }

    #[test]
    fn each_gpu_gets_the_newest_target_that_runs_on_it() {
        let cases =
            [((8, 6), "8.0"), ((9, 0), "9.0a"), ((10, 3), "10.0f"), ((12, 1), "12.0f"), ((13, 0), "8.0")];
        for ((major, minor), target) in cases {
            assert_eq!(chosen(&[Version(major, minor)]).unwrap(), [target]);
        }
        assert_eq!(chosen(&[HOPPER, Version(8, 9), HOPPER]).unwrap(), ["8.0", "9.0a"]);
        assert!(chosen(&[]).unwrap().is_empty());
        assert!(chosen(&[Version(7, 5)]).unwrap_err().contains("7.5"));
    }

    #[test]
    fn kernels_name_only_listed_architectures() {
        let Manifest { archs, kernels, .. } = Manifest::parse().unwrap();
        for arch in kernels.values().flat_map(|kernel| kernel.on.keys()) {
            assert!(archs.iter().any(|target| target.name == *arch), "{arch}");
        }
    }

    #[test]
    fn only_plain_targets_ship_ptx() {
        let gencode = |name: &str| name.parse::<Arch>().unwrap().gencode();
        assert_eq!(gencode("8.0"), "-gencode=arch=compute_80,code=[sm_80,compute_80]");
        assert_eq!(gencode("10.0f"), "-gencode=arch=compute_100f,code=sm_100f");
        assert!("sm_90".parse::<Arch>().is_err());
    }
}
