//! Code that has never run on hardware is tried before it is used.

mod gemms;
mod quantizers;

use super::{Host, Lowering, Scratch};
use crate::backend::{Backend, Gpu};
use crate::error::{Error, Result};
use crate::manifest::HOPPER;
use crate::problem::Address;
use crate::registry::GpuPath;

const REPORT: &str = "Please send us the file that `make report` writes.";

impl<H: Host + Clone> Lowering<H> {
    /// Comes before any job. After Hopper the quantizers convert by the GPU's own instructions on every path, so
    /// there is none to give way to.
    pub fn check_quantizers(&self) -> Result<()> {
        let Backend::Gpu(gpu, path) = self.queue.backend else { return Ok(()) };
        if gpu.capability <= HOPPER && path.has_run_on_hardware() {
            return Ok(());
        }
        // A check waits for the GPU, which a stream cannot do while it is captured.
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

    /// Comes before any GEMM. It moves the queue to the portable path, unless its own has been seen to work. The
    /// first caller to find a fault gets a warning for the user.
    pub fn check_gemms(&mut self) -> Result<Option<String>> {
        let Backend::Gpu(gpu, path) = self.queue.backend else { return Ok(None) };
        let (stream, mut warning) = (self.queue.stream, None);
        if gpu.is_trusted(path).is_none() && !gpu.is_capturing(stream)? {
            let subject = format!("The {} back end", path.name());
            let fault = self.find_gemm_fault(gpu)?.map(|fault| failure(&subject, gpu, &fault));
            // After a fault in a kernel, every call in the context fails.
            if let Some(fault) = &fault
                && self.host.unlocked(|| gpu.synchronize(stream)).is_err()
            {
                return Err(Error::Unavailable(format!(
                    "{fault} The process has lost its CUDA context: start it again with \
                     PRIME_KERNELS_BACKEND=sm80. {REPORT}"
                )));
            }
            let is_first = gpu.record_verdict(path, fault.is_none());
            warning = fault
                .filter(|_| is_first)
                .map(|fault| format!("{fault} The slower sm80 back end takes its place. {REPORT}"));
        }
        if gpu.is_trusted(path) != Some(true) {
            self.queue.backend = Backend::Gpu(gpu, GpuPath::Sm80);
        }
        Ok(warning)
    }

    fn on(&self, backend: Backend) -> Self {
        let mut other = Self { queue: self.queue, host: self.host.clone() };
        other.queue.backend = backend;
        other
    }

    fn trial(&self, gpu: &'static Gpu) -> Trial<'_, H> {
        Trial { gpu, stream: self.queue.stream, scratch: self.scratch(), random: 1 }
    }
}

fn failure(subject: &str, gpu: &Gpu, fault: &str) -> String {
    let Gpu { capability, driver, .. } = gpu;
    format!(
        "{subject} of prime-kernels failed its first run on this GPU (compute capability {capability}, CUDA \
         {driver}): {fault}."
    )
}

/// One random problem's memory on the GPU.
struct Trial<'a, H: Host> {
    gpu: &'a Gpu,
    stream: Address,
    scratch: Scratch<'a, H>,
    random: u32,
}

impl<H: Host> Trial<'_, H> {
    fn draw<T>(&mut self, count: usize, from_byte: impl Fn(u8) -> T) -> Vec<T> {
        let next = || {
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            from_byte((self.random >> 24) as u8)
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    fn upload<T: Sync>(&mut self, values: &[T]) -> Result<Address> {
        let (gpu, stream, address) = (self.gpu, self.stream, self.scratch.take::<T>(values.len())?);
        // SAFETY: the memory is new, on this GPU, and of the values' size.
        self.scratch.host.unlocked(|| unsafe { gpu.upload(values, address, stream) }).map(|()| address)
    }

    /// Uploads `values`, runs `work` on their address, and returns what they then are.
    fn update<T: Send + Sync>(
        &mut self,
        mut values: Vec<T>,
        work: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Vec<T>> {
        let (gpu, stream, address) = (self.gpu, self.stream, self.upload(&values)?);
        work(address)?;
        // SAFETY: these very values gave the memory its size.
        self.scratch.host.unlocked(|| unsafe { gpu.download(&mut values, address, stream) }).map(|()| values)
    }
}
