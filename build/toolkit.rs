//! Finds nvcc, the user's own or the one among the build requirements, and runs it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::manifest::Version;
use crate::selection::Unit;
use crate::{Result, setting};

pub const OWN_INCLUDES: [&str; 2] = ["csrc", "python/prime_kernels/include"];
const RUNTIME: &str = "libcudart_static.a";

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("could not run {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// The `sys.path` of the Python that is building us.
pub struct SitePackages(Vec<PathBuf>);

impl SitePackages {
    pub fn locate() -> Result<Self> {
        let python = setting("PYO3_PYTHON").unwrap_or("python3".into());
        let paths = output(Command::new(python).args(["-c", "import sys; print(*sys.path, sep='\\n')"]))?;
        Ok(Self(paths.lines().map(PathBuf::from).collect()))
    }

    pub fn find(&self, relative: &str) -> Option<PathBuf> {
        self.0.iter().map(|folder| folder.join(relative)).find(|path| path.exists())
    }
}

pub struct Toolkit {
    nvcc: PathBuf,
    pub version: Version,
}

impl Toolkit {
    pub fn locate(site: &SitePackages) -> Result<Option<Self>> {
        let chosen =
            setting("NVCC").map(|name| which::which(&name).map_err(|error| format!("NVCC={name}: {error}")));
        let Some(nvcc) = chosen.transpose()?.or_else(|| site.find("nvidia/cu13/bin/nvcc")) else {
            return Ok(None);
        };
        let nvcc = nvcc.canonicalize()?;
        let banner = output(Command::new(&nvcc).arg("--version"))?;
        let release = banner.split("release ").nth(1).and_then(|rest| rest.split(',').next());
        let version = release.ok_or("nvcc --version names no release")?.parse()?;
        // SAFETY: no other thread has been started yet. This variable is how `cc` is told where nvcc is.
        unsafe { env::set_var("NVCC", &nvcc) };
        Ok(Some(Self { nvcc, version }))
    }

    /// Compiles one source, unless an object of the same content and flags is in the cache. The PTX that nvcc made
    /// the object from stays beside it, in a folder of the same name that ends in `.ptx`.
    pub fn compile(&self, unit: &Unit, flags: &[String], out_dir: &Path) -> Result<PathBuf> {
        let mut flags = flags.to_vec();
        flags.extend(unit.archs.iter().map(|arch| arch.gencode()));
        let mut hasher = DefaultHasher::new();
        (with_own_headers(&unit.source)?, &flags, self.version, env::var("TARGET")?).hash(&mut hasher);
        // OUT_DIR is <target>/<profile>/build/<crate>/out. Every profile shares the cache.
        let cache = out_dir.ancestors().nth(4).unwrap_or(out_dir).join("nvcc-cache");
        let cached = cache.join(format!("{:016x}.o", hasher.finish()));
        let ptx = cached.with_extension("ptx");
        if !cached.exists() || !ptx.exists() {
            let kept = cached.with_extension("tmp");
            fs::create_dir_all(&kept)?;
            let objects = cc::Build::new()
                .cuda(true)
                .cudart("none")
                .opt_level(3)
                .debug(false)
                .warnings(false)
                .inherit_rustflags(false)
                .includes(OWN_INCLUDES)
                .includes(&unit.includes)
                .flags(&flags)
                .flags(["--keep".as_ref(), "--keep-dir".as_ref(), kept.as_os_str()])
                .file(&unit.source)
                .try_compile_intermediates()?;
            for file in fs::read_dir(&kept)? {
                let file = file?.path();
                if file.extension().is_none_or(|extension| extension != "ptx") {
                    fs::remove_file(file)?;
                }
            }
            if !ptx.exists() {
                fs::rename(kept, ptx)?;
            }
            fs::rename(&objects[0], &cached)?;
        }
        Ok(cached)
    }

    pub fn link(&self, objects: &[PathBuf], out_dir: &Path) -> Result<()> {
        cc::Build::new().cpp(true).objects(objects).try_compile("prime_kernels_device")?;
        // Cargo remembers the search path, and pip deletes the build environment.
        fs::write(out_dir.join(RUNTIME), fs::read(self.runtime()?)?)?;
        println!("cargo::rustc-link-lib=static=cudart_static");
        Ok(())
    }

    /// The toolkit has only its own processor's runtime, so a cross build names another.
    fn runtime(&self) -> Result<PathBuf> {
        if let Some(path) = setting("PRIME_KERNELS_CUDART") {
            return Ok(path.into());
        }
        let root = self.nvcc.ancestors().nth(2).ok_or("nvcc is not in a toolkit's bin folder")?;
        let found =
            ["lib", "lib64"].map(|lib| root.join(lib).join(RUNTIME)).into_iter().find(|path| path.exists());
        Ok(found
            .ok_or(format!("{} has no {RUNTIME}: give its path in PRIME_KERNELS_CUDART", root.display()))?)
    }
}

/// The text of a source and of every header of ours that it reaches.
fn with_own_headers(source: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let mut texts = BTreeMap::new();
    let mut pending = vec![source.to_owned()];
    while let Some(path) = pending.pop() {
        let text = fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        for header in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
            let folders = OWN_INCLUDES.map(Path::new).into_iter().chain(path.parent());
            let candidates = folders.map(|folder| folder.join(header));
            pending.extend(candidates.filter(|path| path.exists() && !texts.contains_key(path)));
        }
        texts.insert(path, text);
    }
    Ok(texts)
}
