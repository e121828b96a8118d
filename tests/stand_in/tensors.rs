//! Tensors in the stand-in's memory, and the comparison of a GPU's results with the CPU back end's.

use std::rc::Rc;

use fastrand::Rng;
use half::bf16;
use prime_kernels::backend::{Backend, Queue};
use prime_kernels::error::Result;
use prime_kernels::format::scale_layout::padded_rows;
use prime_kernels::format::{DType, Format};
use prime_kernels::lower::{Host, Lowering};
use prime_kernels::problem::{Address, Device, Layout, Operand, Rows, View};
use ptx_interpreter::Allocation;

#[derive(Clone)]
pub struct Heap;

impl Host for Heap {
    type Memory = Rc<Allocation>;

    fn allocate(&self, bytes: usize) -> Result<(Self::Memory, Address)> {
        let memory = Rc::new(Allocation::new(bytes));
        Ok((memory.clone(), Address(memory.address())))
    }

    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        work()
    }
}

pub fn lowering(backend: Backend) -> Lowering<Heap> {
    Lowering { queue: Queue { backend, stream: Address::default(), threads: 1 }, host: Heap }
}

pub fn view(dtype: DType, shape: &[usize]) -> View {
    View { name: "tensor", dtype, device: Device::Cpu, shape: shape.to_vec(), is_swapped: false }
}

/// How a result is compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    Bytes,
    /// BF16 values that must be equal. Zeros of either sign count as equal.
    Exactly,
    /// BF16 values that went through an approximate function. Each may be off by 1/64 of itself plus 1/500 of
    /// the tensor's mean magnitude.
    Closely,
    /// Like `Closely`, for FP32 values.
    CloselyInFp32,
}

/// One problem's tensors. The same calls give the same values.
pub struct Tensors {
    pub random: Rng,
    inputs: Vec<Allocation>,
    outputs: Vec<(Allocation, Match)>,
}

impl Default for Tensors {
    fn default() -> Self {
        Self { random: Rng::with_seed(1), inputs: Vec::new(), outputs: Vec::new() }
    }
}

impl Tensors {
    /// Makes an input of `count` values. `value` returns the bytes of the value at an index.
    pub fn input<const N: usize>(
        &mut self,
        count: usize,
        mut value: impl FnMut(&mut Rng, usize) -> [u8; N],
    ) -> Address {
        let bytes: Vec<u8> = (0..count).flat_map(|index| value(&mut self.random, index)).collect();
        self.inputs.push(Allocation::of(&bytes));
        Address(self.inputs.last().filter(|_| count > 0).map_or(0, Allocation::address))
    }

    pub fn bf16(&mut self, count: usize, mut value: impl FnMut(&mut Rng, usize) -> f32) -> Address {
        self.input(count, |random, index| bf16::from_f32(value(random, index)).to_le_bytes())
    }

    /// Makes random BF16 multiples of 1/8, from -1 to 1.
    pub fn eighths(&mut self, count: usize) -> Address {
        self.bf16(count, |random, _| f32::from(random.i8(-8..=8)) / 8.)
    }

    pub fn powers_of_two(&mut self, count: usize) -> Address {
        self.input(count, |random, _| 2f32.powi(random.i32(-5..=-2)).to_le_bytes())
    }

    pub fn offsets(&mut self, sizes: &[usize]) -> Address {
        self.input(sizes.len(), |_, group| (sizes[..=group].iter().sum::<usize>() as i32).to_le_bytes())
    }

    /// Makes a random operand. Its values have so few bits that any sum of their products is exact in FP32,
    /// in any order. NVFP4 weights get a global scale for each row if the first group is empty.
    pub fn operand(&mut self, layout: Layout, sizes: &[usize]) -> Operand {
        if layout.format == Format::Bf16 {
            return Operand::bf16(self.eighths(layout.rows.total() * layout.width));
        }
        // Quantized along columns, an operand has zeros between its groups.
        let live: Vec<bool> =
            sizes.iter().flat_map(|&size| (0..padded_rows(size)).map(move |row| row < size)).collect();
        let is_live = |byte: usize| {
            !matches!(layout.rows, Rows::Plain(_)) || live.get(byte % layout.width) == Some(&true)
        };
        let code = |random: &mut Rng| match layout.format.codec().bits {
            4 => random.u8(..),
            _ => random.u8(0x30..0x48) | random.u8(..) & 0x80,
        };
        let is_nvfp4 = matches!(layout.format, Format::Nvfp4 | Format::RoundedNvfp4);
        let scales = if is_nvfp4 { 0x30..0x40 } else { 124..127 };
        let per_row_global_scales = is_nvfp4 && matches!(layout.rows, Rows::Experts { .. }) && sizes[0] == 0;
        Operand {
            data: self.input(layout.rows.total() * layout.row_bytes(), |random, byte| {
                [code(random) * u8::from(is_live(byte))]
            }),
            block_scales: match layout.format {
                Format::Fp8Block => self.powers_of_two(layout.block_scale_bytes() / 4),
                _ => self.input(layout.block_scale_bytes(), |random, _| [random.u8(scales.clone())]),
            },
            global_scales: self.powers_of_two(if per_row_global_scales {
                layout.rows.total()
            } else {
                layout.global_scale_count()
            }),
            per_row_global_scales,
            ..Operand::default()
        }
    }

    /// Makes block scales for four-bit weights, from the whole range that every kernel takes: any finite scale
    /// of NVFP4, and those of MXFP4 up to 2^120.
    pub fn any_scales(&mut self, layout: Layout) -> Address {
        let largest = if layout.format == Format::Mxfp4 { 127 + 120 } else { 0x7E };
        self.input(layout.block_scale_bytes(), |random, _| [random.u8(..=largest)])
    }

    /// Allocates an output that will be compared as `how` says. It starts with every bit set, which is NaN.
    pub fn output(&mut self, count: usize, how: Match) -> Address {
        let size = match how {
            Match::Bytes => 1,
            Match::Exactly | Match::Closely => 2,
            Match::CloselyInFp32 => 4,
        };
        self.outputs.push((Allocation::new(count * size), how));
        Address(self.outputs.last().filter(|_| count > 0).map_or(0, |(memory, _)| memory.address()))
    }

    pub fn quantized_output(&mut self, layout: Layout) -> Operand {
        Operand {
            data: self.output(layout.rows.total() * layout.row_bytes(), Match::Bytes),
            block_scales: self.output(layout.block_scale_bytes(), Match::Bytes),
            global_scales: self.output(4 * layout.global_scale_count(), Match::Bytes),
            ..Operand::default()
        }
    }

    pub fn results(&self) -> Vec<Vec<f32>> {
        let values = |(memory, how): &(Allocation, Match)| match (memory.to_vec(), how) {
            (bytes, Match::Bytes) => bytes.into_iter().map(f32::from).collect(),
            (bytes, Match::CloselyInFp32) => {
                bytes.as_chunks().0.iter().map(|own| f32::from_le_bytes(*own)).collect()
            }
            (bytes, _) => bytes.as_chunks().0.iter().map(|own| bf16::from_le_bytes(*own).to_f32()).collect(),
        };
        self.outputs.iter().map(values).collect()
    }
}

/// Runs `job` on a back end and on the CPU, and says how their outputs differ or why it failed.
pub fn compare_with_cpu(
    backend: Backend,
    job: impl Fn(&Lowering<Heap>, &mut Tensors) -> Result<()>,
) -> std::result::Result<(), String> {
    let (mut got, mut want) = (Tensors::default(), Tensors::default());
    job(&lowering(Backend::Cpu), &mut want).unwrap();
    job(&lowering(backend), &mut got).map_err(|error| error.to_string())?;
    let all = got.results().into_iter().zip(want.results()).zip(&want.outputs);
    for (output, ((got, want), (_, how))) in all.enumerate() {
        let mean = want.iter().map(|value| value.abs()).sum::<f32>() / want.len() as f32;
        let tolerance = |want: f32| match how {
            Match::Bytes | Match::Exactly => 0.,
            _ => want.abs() / 64. + mean / 500.,
        };
        // NaN agrees with nothing, so a float that was never written counts as wrong.
        let agrees = |index: &usize| (got[*index] - want[*index]).abs() <= tolerance(want[*index]);
        let wrong: Vec<usize> = (0..want.len()).filter(|index| !agrees(index)).collect();
        if let Some(&first) = wrong.first() {
            let (count, all, got, want) = (wrong.len(), want.len(), got[first], want[first]);
            return Err(format!(
                "{count} of {all} values of output {output} differ, first at {first}: {got} for {want}"
            ));
        }
    }
    Ok(())
}
