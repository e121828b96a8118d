//! Compares the quantizers that use Blackwell's conversion instructions with the CPU's quantizers.

use half::bf16;

use super::Finding;
use crate::backend::{Backend, Gpu};
use crate::error::Result;
use crate::format::Format;
use crate::format::nvfp4::{Arithmetic, BLOCK, Recipe, Scales};
use crate::lower::{Host, Lowering};
use crate::problem::{Address, Job, Layout, Operand, Rows, Values};
use crate::registry::Registry;

const ROWS: usize = 128;
const WIDTH: usize = 256;
const ACTIVATIONS: Rows = Rows::Grouped { groups: 1, rows: ROWS };
const WEIGHTS: Rows = Rows::Experts { experts: 1, rows: ROWS };

const QUANTIZERS: [(&str, Format, Rows, Scales); 6] = [
    ("quantize_nvfp4_activations", Format::Nvfp4, ACTIVATIONS, Scales::Plain),
    ("quantize_nvfp4_activations", Format::Nvfp4, ACTIVATIONS, Scales::FOUR_OVER_SIX),
    ("quantize_nvfp4_weights", Format::Nvfp4, WEIGHTS, Scales::Plain),
    ("quantize_nvfp4_weights", Format::Nvfp4, WEIGHTS, Scales::FOUR_OVER_SIX),
    ("quantize_mxfp8_weights", Format::Mxfp8, WEIGHTS, Scales::Plain),
    ("_quantize_mxfp4_weights", Format::Mxfp4, WEIGHTS, Scales::Plain),
];

/// Room for any one tensor of a trial.
#[derive(Clone)]
#[repr(align(16))]
struct Tensor([u16; ROWS * WIDTH]);

const TENSORS: [&str; 5] = ["values", "offsets", "codes", "block scales", "global scales"];

impl<H: Host + Clone> Lowering<H> {
    pub(super) fn find_quantizer_fault(&self, gpu: &'static Gpu) -> Result<Finding> {
        let (registry, mut cpu) = (Registry::get()?, self.on(Backend::Cpu));
        cpu.queue.threads = 1;
        for (op, format, rows, scales) in QUANTIZERS.into_iter().filter(|(op, ..)| registry.has_op(op)) {
            let (layout, mut trial) = (Layout { format, rows, width: WIDTH }, self.trial(gpu));
            let mut want = vec![Tensor([0; ROWS * WIDTH]); TENSORS.len()];
            for (index, byte) in trial.draw(ROWS * WIDTH, |byte| byte).into_iter().enumerate() {
                want[0].0[index] = bf16::from_f32(value(index, byte)).to_bits();
            }
            want[1].0[0] = ROWS as u16;
            // SAFETY: each side has all the tensors, in its own memory.
            let got = unsafe {
                let got = trial.update(want.clone(), |first| self.quantize(layout, scales, first))?;
                cpu.quantize(layout, scales, Address(want.as_mut_ptr().expose_provenance()))?;
                got
            };
            if let Some(wrong) = (0..TENSORS.len()).find(|&index| got[index].0 != want[index].0) {
                return Ok(Some(format!(
                    "in {op} ({scales:?}), the {} differ from the CPU's",
                    TENSORS[wrong]
                )));
            }
        }
        Ok(None)
    }

    /// # Safety
    /// The [`TENSORS`] lie one after another on this queue's device, starting at `first`.
    unsafe fn quantize(&self, layout: Layout, scales: Scales, first: Address) -> Result<()> {
        let [bf16, offsets, data, block_scales, global_scales] =
            std::array::from_fn(|index| Address(first.0 + index * size_of::<Tensor>()));
        let offsets = if matches!(layout.rows, Rows::Grouped { .. }) { offsets } else { Address::default() };
        let values = Values::new(layout, offsets, bf16);
        let out = Operand { data, block_scales, ..Operand::default() };
        // This arithmetic has no approximate reciprocal, so only the conversion instructions can differ from
        // the CPU.
        let recipe = Recipe { arithmetic: Arithmetic::FlashInferExact, scales, inf_is_nan: true };
        // SAFETY: the caller vouches for the tensors, and no output is larger than the values.
        unsafe {
            match layout.format {
                Format::Nvfp4 => self.quantize_nvfp4(values, Operand { global_scales, ..out }, recipe),
                Format::Mxfp4 => self.run(&Job::QuantizeMxfp4 { values, out }),
                _ => self.quantize_mxfp8(values, None, [Some(out), None], true),
            }
        }
    }
}

/// One value of the test tensor. The values give plain NVFP4 a global scale of 1 and block scales that are
/// powers of two, as MXFP4's always are. So a value that lies halfway between two E2M1 codes still does after
/// scaling.
fn value(index: usize, byte: u8) -> f32 {
    let unscaled = match index % BLOCK {
        _ if index.is_multiple_of(WIDTH) => return 6. * 448.,
        0 => 6.,
        _ => (f32::from(byte % 97) - 48.) / 8.,
    };
    unscaled * 2f32.powi((index / BLOCK % 13) as i32 - 6)
}
