//! What the driver reports about each GPU, what the first run (`lower/first_run`) found out about it, and its
//! CUDA context.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use crate::error::{Error, Result};
use crate::manifest::Version;
use crate::problem::Address;
use crate::registry::GpuPath;

pub fn failed(action: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::system(action, format!("{:?}", error.0))
}

/// The newest CUDA release that the driver supports.
pub fn driver_version() -> Result<Version> {
    // SAFETY: this only tries to load the driver. Without the check, cudarc panics where there is none.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Unavailable("No NVIDIA driver was found: install one, or use the CPU.".into()));
    }
    let mut version = 0;
    // SAFETY: the driver is there, and `version` outlives the call.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed("cuDriverGetVersion"))?;
    Ok(Version(version as u32 / 1000, version as u32 % 1000 / 10))
}

/// The size of a GPU, which a launch's grid has to fill.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub multiprocessors: usize,
    /// The shared memory of each SM.
    pub shared_kib: usize,
}

impl Size {
    /// Returns the size that a back end plans for. When Hopper emulates sm_120, it keeps to that chip's shared
    /// memory, and so runs the same plans.
    pub fn on(self, path: GpuPath) -> Self {
        const SM120_KIB: usize = 100;
        if path == GpuPath::Sm120 {
            Self { shared_kib: self.shared_kib.min(SM120_KIB), ..self }
        } else {
            self
        }
    }
}

pub struct Gpu {
    handle: sys::CUdevice,
    /// The primary context, for a thread that has no context on this GPU. It is never released.
    context: OnceLock<Address>,
    /// For each back end, whether its GEMMs passed their first run.
    verdicts: [OnceLock<bool>; GpuPath::COUNT],
    decodes_weights: AtomicBool,
    /// The fault that the quantizers' first run found, if any. It is unset until that run.
    pub quantizer_fault: OnceLock<Option<String>>,
    pub capability: Version,
    pub driver: Version,
    pub size: Size,
}

impl Gpu {
    /// Finds a GPU by its ordinal, without creating a CUDA context.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: LazyLock<Result<Vec<Gpu>>> = LazyLock::new(Gpu::list);
        let gpus = GPUS.as_ref().map_err(Error::clone)?;
        gpus.get(ordinal).ok_or_else(|| {
            let count = gpus.len();
            Error::Unavailable(format!(
                "There is no GPU {ordinal} among the {count} visible: choose another device."
            ))
        })
    }

    fn list() -> Result<Vec<Self>> {
        let driver = driver_version()?;
        result::init().map_err(|error| {
            Error::Unavailable(format!(
                "The NVIDIA driver offers no GPU ({:?}): check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU.",
                error.0
            ))
        })?;
        let describe = |ordinal| {
            let handle = result::device::get(ordinal)?;
            // SAFETY: the driver has just returned `handle`.
            let read = |attribute| unsafe { result::device::get_attribute(handle, attribute) };
            let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32;
            let minor = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32;
            let multiprocessors = read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
            let shared_kib =
                read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)? as usize >> 10;
            Ok(Self {
                handle,
                context: OnceLock::new(),
                verdicts: Default::default(),
                decodes_weights: AtomicBool::new(true),
                quantizer_fault: OnceLock::new(),
                capability: Version(major, minor),
                driver,
                size: Size { multiprocessors, shared_kib },
            })
        };
        result::device::get_count()
            .and_then(|count| (0..count).map(describe).collect())
            .map_err(failed("listing the GPUs"))
    }

    /// Whether a back end may be used. For one that has never run on hardware, this is `None` until its first
    /// run.
    pub fn is_trusted(&self, path: GpuPath) -> Option<bool> {
        if path.has_run_on_hardware() { Some(true) } else { self.verdicts[path as usize].get().copied() }
    }

    /// Only a back end's first verdict counts. Returns whether this was the first.
    pub fn record_verdict(&self, path: GpuPath, trusted: bool) -> bool {
        self.verdicts[path as usize].set(trusted).is_ok()
    }

    /// Whether a pass may decode four-bit weights for CUTLASS's BF16 kernel. The first run rules that out if
    /// the result would differ from the portable kernel's.
    pub fn decodes_weights(&self) -> bool {
        self.decodes_weights.load(Ordering::Relaxed)
    }

    /// The first run calls this before [`Self::record_verdict`], so any thread that sees the verdict sees
    /// this change too.
    pub fn stop_decoding_weights(&self) {
        self.decodes_weights.store(false, Ordering::Relaxed);
    }

    pub fn is_capturing(&self, stream: Address) -> Result<bool> {
        // SAFETY: the stream belongs to this GPU's context.
        let ask = || unsafe { result::stream::is_capturing(stream.pointer()) };
        let status = self.in_context(|| ask().map_err(failed("cuStreamIsCapturing")))?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub fn synchronize(&self, stream: Address) -> Result<()> {
        // SAFETY: the stream belongs to this GPU's context.
        let wait = || unsafe { result::stream::synchronize(stream.pointer()) };
        self.in_context(|| wait().map_err(failed("cuStreamSynchronize")))
    }

    /// # Safety
    /// `target` is this GPU's memory, with room for `values`.
    pub unsafe fn upload<T>(&self, values: &[T], target: Address, stream: Address) -> Result<()> {
        // SAFETY: the caller vouches for the target, and the wait makes `values` outlive the copy.
        self.in_context(|| unsafe {
            result::memcpy_htod_async(target.0 as u64, values, stream.pointer())
                .and_then(|()| result::stream::synchronize(stream.pointer()))
                .map_err(failed("copying to the GPU"))
        })
    }

    /// # Safety
    /// `source` is this GPU's memory, and holds as many `T` as `values` does.
    pub unsafe fn download<T>(&self, values: &mut [T], source: Address, stream: Address) -> Result<()> {
        // SAFETY: as in `upload`.
        self.in_context(|| unsafe {
            result::memcpy_dtoh_async(values, source.0 as u64, stream.pointer())
                .and_then(|()| result::stream::synchronize(stream.pointer()))
                .map_err(failed("copying from the GPU"))
        })
    }

    /// Runs `work` with this GPU current, and leaves the thread's current GPU as it was.
    pub(super) fn in_context<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_current()? {
            return work();
        }
        let context = self.context()?.pointer();
        // SAFETY: the context is retained and never released.
        unsafe { sys::cuCtxPushCurrent_v2(context) }.result().map_err(failed("cuCtxPushCurrent"))?;
        let outcome = work();
        // SAFETY: this undoes the push above.
        let popped = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) }.result();
        outcome.and_then(|value| popped.map(|()| value).map_err(failed("cuCtxPopCurrent")))
    }

    /// Whether the thread's current context is on this GPU. Any such context is kept, a green context too:
    /// the null stream means the current context's default stream, so in another context our kernels would
    /// not be ordered with torch's.
    fn is_current(&self) -> Result<bool> {
        if result::ctx::get_current().map_err(failed("cuCtxGetCurrent"))?.is_none() {
            return Ok(false);
        }
        let mut device = 0;
        // SAFETY: a context is current, and `device` outlives the call.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result().map_err(failed("cuCtxGetDevice"))?;
        Ok(device == self.handle)
    }

    fn context(&self) -> Result<Address> {
        if let Some(&context) = self.context.get() {
            return Ok(context);
        }
        // SAFETY: the driver returned `handle`. Two threads that race here get the same context.
        let context = unsafe { result::primary_ctx::retain(self.handle) }
            .map_err(failed("cuDevicePrimaryCtxRetain"))?;
        Ok(*self.context.get_or_init(|| Address(context.expose_provenance())))
    }
}
