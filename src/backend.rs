//! The one interface to every back end.

use crate::error::Result;
use crate::format::{mxfp8, nvfp4};
use crate::problem::{
    AdamW, Address, CastTarget, Combine, Device, Epilogue, Gather, GatherRows, Gemm, GemmShape, Layout,
    Mxfp8Rows, Operand, Partials, Product, RmsNorm, RoundRows, Sort, SumDots, Typed, Values,
};
use crate::registry::{GpuPath, Registry};
use crate::{cpu, cuda};

pub use cuda::{driver_version, first_run};

/// What runs a kernel's ops on one device.
#[derive(Clone, Copy)]
pub enum Backend {
    Cpu,
    Gpu(&'static cuda::Gpu, GpuPath),
}

impl Backend {
    pub fn select(kernel: &str, device: Device) -> Result<Self> {
        let registry = Registry::get()?;
        registry.built(kernel)?;
        let Device::Cuda(ordinal) = device else { return Ok(Self::Cpu) };
        let gpu = cuda::Gpu::get(ordinal)?;
        let path = registry.gpu_path(kernel, gpu.capability, gpu.driver)?;
        Ok(Self::Gpu(gpu, if gpu.is_trusted(path) == Some(false) { GpuPath::Sm80 } else { path }))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Gpu(_, path) => path.name(),
        }
    }

    /// What this back end's MXFP8 GEMM does to its operands, unless it is told to be exact.
    pub fn gemm_rebase(self) -> mxfp8::Rebase {
        if matches!(self, Self::Gpu(_, GpuPath::Sm90)) { mxfp8::Rebase::Always } else { mxfp8::Rebase::Never }
    }

    /// The bytes of scratch memory that quantizing a tensor of this layout to NVFP4 needs.
    pub fn nvfp4_scratch_bytes(self, layout: Layout) -> usize {
        match self {
            Self::Cpu => 0,
            Self::Gpu(..) => cuda::plan::nvfp4_scratch_bytes(layout),
        }
    }

    /// Whether a layer with these routed rows is quicker by [`RoundRows`] than by the quantizers.
    pub fn rounds_rows(self, rows: usize, experts: usize) -> bool {
        matches!(self, Self::Gpu(_, GpuPath::Sm80 | GpuPath::Sm90))
            && rows > 0
            && cuda::has_few_rows(rows, experts)
    }

    /// The layout of an input gradient's quantized weights, if they must be dequantized before it is planned.
    pub fn dequantized_b(self, shape: &GemmShape) -> Option<Layout> {
        let Product::InputGradient { .. } = shape.product else { return None };
        let is_fused = matches!(self, Self::Gpu(_, GpuPath::Sm90)) && cuda::dequantizes_in_registers(shape);
        shape.packed_layouts().filter(|_| !is_fused).map(|[_, b]| b)
    }

    /// Only a forward product of one group `may_split` its depth, which changes bits.
    pub fn plan(self, shape: &GemmShape, may_split: bool) -> Result<GemmPlan> {
        let Self::Gpu(gpu, path) = self else { return Ok(GemmPlan::Cpu) };
        let multiprocessors = gpu.multiprocessors;
        Ok(GemmPlan::Gpu {
            kernel: cuda::GemmKernel::choose(shape, path, multiprocessors, may_split)?,
            multiprocessors,
        })
    }

    pub fn sort_scratch_bytes(self, sort: &Sort) -> usize {
        if let Self::Cpu = self { 0 } else { cuda::plan::sort(sort.shape).scratch_bytes }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum GemmPlan {
    Cpu,
    Gpu { kernel: cuda::GemmKernel, multiprocessors: usize },
}

impl GemmPlan {
    pub fn scratch_bytes(self, gemm: &Gemm) -> usize {
        let Self::Gpu { kernel, multiprocessors } = self else { return 0 };
        kernel.scratch_bytes(gemm, multiprocessors)
    }

    /// What the GEMM itself does of its gather and its step. The rest takes jobs of its own.
    pub fn fusion(self, gemm: &Gemm) -> Fusion {
        if let Self::Gpu { kernel, .. } = self { kernel.fusion(gemm) } else { Fusion::default() }
    }

    /// The pieces that the depth is cut into.
    pub fn splits(self) -> usize {
        if let Self::Gpu { kernel, .. } = self { kernel.splits() } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fusion {
    pub gathers_data: bool,
    pub gathers_scales: bool,
    pub has_epilogue: bool,
}

// One lives on the stack for the length of a call.
#[allow(clippy::large_enum_variant)]
pub enum Job {
    QuantizeNvfp4 {
        values: Values,
        out: Operand,
        recipe: nvfp4::Recipe,
        scratch: Address,
    },
    QuantizeMxfp8 {
        values: Values,
        /// Only on a GPU.
        gather: Option<Gather>,
        along_rows: Option<Operand>,
        along_columns: Option<Operand>,
        recipe: mxfp8::Recipe,
    },
    Dequantize {
        source: Operand,
        values: Values,
    },
    ConvertMxfp8Rows {
        tensor: Mxfp8Rows,
        quantize: bool,
    },
    Gemm {
        gemm: Gemm,
        plan: GemmPlan,
        scratch: Address,
    },
    Sort {
        sort: Sort,
        scratch: Address,
    },
    Unsort(Sort),
    /// Only on a GPU. The sort needs no scratch memory.
    RoundRows {
        rows: RoundRows,
        sort: Option<Sort>,
    },
    GatherRows(GatherRows),
    /// The step of a GEMM whose result has been written.
    Epilogue {
        epilogue: Epilogue,
        shape: GemmShape,
        offsets: Address,
        result: Address,
    },
    Combine(Combine),
    SumDots(SumDots),
    Cast {
        source: Typed,
        target: CastTarget,
    },
    ReducePartials {
        partials: Partials,
        target: CastTarget,
    },
    RmsNorm(RmsNorm),
    AdamW(AdamW),
}

/// Where a job runs.
pub enum Queue {
    Cpu { threads: usize },
    Gpu { gpu: &'static cuda::Gpu, path: GpuPath, stream: Address },
}

impl Queue {
    /// Runs `job` on the CPU, or enqueues it on a GPU.
    ///
    /// # Safety
    /// Each address in `job` must be that of a dense tensor on this queue's device, aligned to
    /// [`crate::problem::ALIGNMENT`], with the dtype and shape that the job's layout or shape gives it.
    /// Outputs overlap nothing, but that sums may be finished into their addend. All stay allocated until the job has run.
    pub unsafe fn run(&self, job: &Job) -> Result<()> {
        // SAFETY: both back ends ask what this function asks.
        unsafe {
            match *self {
                Self::Cpu { threads } => cpu::run(job, threads),
                Self::Gpu { gpu, path, stream } => cuda::run(job, gpu, path, stream),
            }
        }
    }
}
