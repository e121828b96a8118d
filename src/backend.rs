//! The one interface through which the lowering plans and runs jobs, on the CPU and on every GPU back end.

use crate::cuda::GemmKernel;
use crate::error::Result;
use crate::format::Format;
use crate::format::mxfp8::Rebase;
use crate::problem::{Address, Device, FindChanges, Gemm, GemmShape, Job, Layout, Product, Sort};
use crate::registry::{GpuPath, Registry};
use crate::{cpu, cuda};

pub use cuda::{Fusion, Gpu, cap_multiprocessors, driver_version};

/// The CPU, or one GPU with the family of GEMM kernels that it uses.
#[derive(Clone, Copy)]
pub enum Backend {
    Cpu,
    Gpu(&'static Gpu, GpuPath),
}

impl Backend {
    pub fn select(kernel: &str, device: Device) -> Result<Self> {
        let registry = Registry::get()?;
        registry.built(kernel)?;
        let Device::Cuda(ordinal) = device else { return Ok(Self::Cpu) };
        let gpu = Gpu::get(ordinal)?;
        let path = registry.gpu_path(kernel, gpu.capability, gpu.driver)?;
        Ok(Self::Gpu(gpu, if gpu.is_trusted(path) == Some(false) { GpuPath::Sm80 } else { path }))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Gpu(_, path) => path.name(),
        }
    }

    /// Whether this back end's MXFP8 GEMM needs its operands rebased, which gives each span of 128 values one
    /// scale (see docs/numerics.md).
    pub fn gemm_rebase(self, exact: bool) -> Rebase {
        if matches!(self, Self::Gpu(_, GpuPath::Sm90)) && !exact { Rebase::Always } else { Rebase::Never }
    }

    /// The bytes of scratch memory that quantizing a tensor of this layout to NVFP4 needs.
    pub fn nvfp4_scratch_bytes(self, layout: Layout) -> usize {
        if let Self::Cpu = self { 0 } else { cuda::plan::nvfp4_scratch_bytes(layout) }
    }

    /// The number of partial sums that a [`FindChanges`] job needs room for.
    pub fn fingerprint_partials(self, job: &FindChanges) -> usize {
        if let Self::Cpu = self { 0 } else { cuda::hashing_grid(job) * job.tensors.len() }
    }

    pub fn sort_scratch_bytes(self, sort: &Sort) -> usize {
        if let Self::Cpu = self { 0 } else { cuda::plan::sort(sort.shape).scratch_bytes }
    }

    /// Whether this GEMM's A is made faster by [`Job::RoundRows`] than by the ordinary quantizers.
    pub fn rounds_rows(self, shape: &GemmShape) -> bool {
        matches!(self, Self::Gpu(_, GpuPath::Sm80 | GpuPath::Sm90))
            && shape.rows > 0
            && cuda::has_few_rows(shape)
    }

    /// Whether B has to be dequantized by a pass of its own, before the GEMM is planned.
    pub fn dequantizes_b(self, shape: &GemmShape) -> bool {
        let in_registers =
            matches!(self, Self::Gpu(_, GpuPath::Sm90)) && cuda::dequantizes_in_registers(shape);
        matches!(shape.product, Product::InputGradient { .. }) && shape.b.is_block_scaled() && !in_registers
    }

    /// Whether a pass decodes NVFP4 or MXFP4 weights to BF16, so that CUTLASS's kernel can take them on sm_100
    /// and sm_110 (not run on the chip). The weights keep any global scales. With few rows an expert, the
    /// portable GEMM runs instead, because the pass alone would move more bytes than that GEMM does.
    pub fn decodes_b(self, gemm: &Gemm) -> bool {
        let shape = &gemm.shape;
        matches!(self, Self::Gpu(gpu, GpuPath::Sm100 | GpuPath::Sm110) if gpu.decodes_weights())
            && matches!([shape.a, shape.b.standard()], [Format::Bf16, Format::Nvfp4 | Format::Mxfp4])
            && gemm.a.global_scales.is_null()
            && shape.is_forward()
            && !cuda::has_few_rows(shape)
    }

    /// Whether B has to be converted to the standard layout by a pass of its own. Only Hopper's kernels and
    /// the CPU read shuffled weights, but a module can be moved or have another back end forced on it.
    pub fn unshuffles_b(self, shape: &GemmShape) -> bool {
        shape.b == Format::ShuffledNvfp4 && !matches!(self, Self::Cpu | Self::Gpu(_, GpuPath::Sm90))
    }

    /// Returns the FP8 format in which this GEMM's kernel reads a quantized A. Hopper multiplies four-bit weights
    /// by MXFP8 in an interleaved layout. Any other A keeps its format.
    pub fn format_of_a(self, shape: &GemmShape) -> Format {
        let interleaves = matches!(self, Self::Gpu(_, GpuPath::Sm90)) && cuda::expands_weights(shape);
        if interleaves { Format::InterleavedFp8 } else { shape.a }
    }

    /// Whether a GEMM takes [`crate::problem::Operand::up`], with this many rows an expert.
    pub fn multiplies_halves(self, rows: usize) -> bool {
        self.writes_halves() && cuda::reads_halves(rows)
    }

    /// Whether a GEMM takes [`Gemm::in_halves`].
    pub fn writes_halves(self) -> bool {
        matches!(self, Self::Gpu(_, GpuPath::Sm90))
    }

    /// Whether the quantizers take [`crate::problem::Values::up`].
    pub fn quantizes_halves(self) -> bool {
        matches!(self, Self::Gpu(..))
    }

    /// Chooses the kernel for a GEMM. Splitting K changes the bits of the result, so only a dense layer,
    /// which is one group of all the rows, passes `may_split`.
    pub fn plan(self, gemm: &Gemm, may_split: bool) -> Result<GemmPlan> {
        let Self::Gpu(gpu, path) = self else { return Ok(GemmPlan { splits: 1, ..GemmPlan::default() }) };
        let mut gemm = *gemm;
        if self.unshuffles_b(&gemm.shape) {
            gemm.shape.b = Format::Nvfp4;
        }
        if self.decodes_b(&gemm) {
            gemm.shape.b = Format::Bf16;
        }
        let chosen = GemmKernel::choose(&gemm.shape, path, gpu.size.on(path), may_split)?;
        let kernel = chosen.get();
        Ok(GemmPlan {
            kernel: Some(chosen),
            decodes_a: kernel.decodes_a(&gemm.shape),
            fusion: kernel.fusion(&gemm),
            splits: kernel.splits(&gemm.shape, may_split),
            scratch_bytes: kernel.scratch_bytes(&gemm, gpu.size.multiprocessors),
        })
    }
}

/// Which kernel runs a GEMM, and which steps the kernel leaves to other jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GemmPlan {
    /// The CPU has one GEMM, and so names no kernel.
    kernel: Option<GemmKernel>,
    /// Whether the kernel needs a quantized A decoded to BF16 first.
    pub decodes_a: bool,
    pub fusion: Fusion,
    /// The number of pieces that K is cut into.
    pub splits: usize,
    pub scratch_bytes: usize,
}

/// Where jobs run: on a stream of a GPU, or on `threads` threads of the CPU.
#[derive(Clone, Copy)]
pub struct Queue {
    pub backend: Backend,
    pub stream: Address,
    pub threads: usize,
}

impl Queue {
    /// Runs `job` on the CPU, or enqueues it on a GPU.
    ///
    /// # Safety
    /// Each address in `job` must be that of a dense tensor on this queue's device, aligned to
    /// [`crate::problem::ALIGNMENT`], with the dtype and shape that the job's layout or shape gives it.
    /// Outputs overlap nothing, except that partials may be reduced into their addend. All stay allocated
    /// until the job has run.
    pub unsafe fn run(&self, job: &Job) -> Result<()> {
        // SAFETY: both back ends have the same requirements as this function.
        unsafe {
            match self.backend {
                Backend::Cpu => cpu::run(job, self.threads),
                Backend::Gpu(gpu, _) => cuda::run(job, gpu, self.stream),
            }
        }
    }

    /// # Safety
    /// The requirements of [`Self::run`] hold. `plan` is this back end's plan for this GEMM, the steps that
    /// it leaves to other jobs have been done, and `scratch` has the size that it asks for.
    pub unsafe fn multiply(&self, gemm: &Gemm, plan: GemmPlan, scratch: Address) -> Result<()> {
        // SAFETY: as in `run`.
        unsafe {
            match (self.backend, plan.kernel) {
                (Backend::Gpu(gpu, path), Some(kernel)) => {
                    cuda::multiply(gemm, kernel, scratch, gpu, path, self.stream)
                }
                _ => cpu::multiply(gemm, self.threads),
            }
        }
    }
}
