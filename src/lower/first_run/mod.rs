//! The "first run": the checks that a process makes before it uses code that has never run on its kind of
//! GPU.

mod decoding;
mod epilogues;
mod gemms;
mod quantizers;
mod trial;

use super::{Host, Lowering};
use crate::backend::{Backend, Gpu};
use crate::error::{Error, Result};
use crate::manifest::HOPPER;
use crate::registry::GpuPath;

const REPORT: &str = "Please send us the file that `make report` writes.";

/// What a check found wrong, as part of a message for the user.
type Finding = Option<String>;

impl<H: Host + Clone> Lowering<H> {
    /// Checks the quantizers, before any job. On GPUs after Hopper, every back end converts with the chip's
    /// own instructions. A fault is therefore an error, since no other back end could take over.
    pub fn check_quantizers(&self) -> Result<()> {
        let Backend::Gpu(gpu, path) = self.queue.backend else { return Ok(()) };
        if gpu.capability <= HOPPER && path.has_run_on_hardware() {
            return Ok(());
        }
        // A check waits for the GPU, which a stream cannot do while a CUDA graph captures it.
        if gpu.quantizer_fault.get().is_none() && !gpu.is_capturing(self.queue.stream)? {
            let fault = self.find_quantizer_fault(gpu)?;
            gpu.quantizer_fault.get_or_init(|| fault);
        }
        let Some(Some(fault)) = gpu.quantizer_fault.get() else { return Ok(()) };
        Err(Error::Unavailable(format!(
            "{} Reinstall with PRIME_KERNELS_ARCH=8.0, whose code converts in software. {REPORT}",
            failure("A quantizer", gpu, fault)
        )))
    }

    /// Checks the back end's GEMMs, before any GEMM. Unless they have been seen to work, this moves the queue
    /// to the portable back end. The first caller to find a fault gets a warning to show to the user.
    pub fn check_gemms(&mut self) -> Result<Option<String>> {
        let Backend::Gpu(gpu, path) = self.queue.backend else { return Ok(None) };
        let mut warning = None;
        if gpu.is_trusted(path).is_none() && !gpu.is_capturing(self.queue.stream)? {
            warning = self.judge_gemms(gpu, path)?;
        }
        if gpu.is_trusted(path) != Some(true) {
            self.queue.backend = Backend::Gpu(gpu, GpuPath::Sm80);
        }
        Ok(warning)
    }

    /// Runs the checks of the GEMMs and records their verdicts. Returns the warning, if this thread's verdict
    /// is the first.
    fn judge_gemms(&self, gpu: &'static Gpu, path: GpuPath) -> Result<Option<String>> {
        let (subject, stream) = (format!("The {} back end", path.name()), self.queue.stream);
        // After a kernel faults, every call in its CUDA context fails.
        let survived = |finding: Finding| match finding {
            Some(fault) if self.host.unlocked(|| gpu.synchronize(stream)).is_err() => {
                Err(Error::Unavailable(format!(
                    "{} The process has lost its CUDA context: start it again with PRIME_KERNELS_BACKEND=sm80. \
                     {REPORT}",
                    failure(&subject, gpu, &fault)
                )))
            }
            finding => Ok(finding),
        };
        let difference = survived(self.find_decoding_difference(gpu)?)?;
        if difference.is_some() {
            gpu.stop_decoding_weights();
        }
        let fault = match survived(self.find_gemm_fault(gpu)?)? {
            None => survived(self.find_epilogue_fault(gpu)?)?,
            fault => fault,
        };
        let is_first = gpu.record_verdict(path, fault.is_none());
        let warning = match (fault, difference) {
            (Some(fault), _) => {
                format!("{} The slower sm80 back end takes its place.", failure(&subject, gpu, &fault))
            }
            (None, Some(difference)) => format!(
                "On this GPU, prime-kernels multiplies four-bit weights by BF16 activations with its portable \
                 kernel at every batch size, so that a token's result does not depend on its batch. With the \
                 chip's own BF16 kernel, {difference}."
            ),
            (None, None) => return Ok(None),
        };
        Ok(is_first.then(|| format!("{warning} {REPORT}")))
    }

    /// The same queue and host, on another back end.
    fn on(&self, backend: Backend) -> Self {
        let mut other = Self { queue: self.queue, host: self.host.clone() };
        other.queue.backend = backend;
        other
    }
}

/// Runs a check of an untrusted kernel, and counts an error as a finding against that kernel.
fn blaming_the_kernel(check: impl FnOnce() -> Result<Finding>) -> Result<Finding> {
    match check() {
        // Running out of memory is no fault of the kernel's.
        Err(error @ Error::Host(_)) => Err(error),
        Err(error) => Ok(Some(error.to_string())),
        finding => finding,
    }
}

fn failure(subject: &str, gpu: &Gpu, fault: &str) -> String {
    let Gpu { capability, driver, .. } = gpu;
    format!(
        "{subject} of prime-kernels failed its first run on this GPU (compute capability {capability}, CUDA \
         {driver}): {fault}."
    )
}
