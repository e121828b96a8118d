//! CUTLASS's own block-scaled GEMMs, which run on real chips, must match FP64 in the interpreter.
//!
//! No code of ours takes part, so a misreading of the manual that our kernels share cannot hide here.

use half::bf16;
use prime_kernels::format::Format::{self, Mxfp4, Mxfp8, Nvfp4};
use prime_kernels::problem::Address;

use crate::cards::{CONTEXT, Card, SM100, SM120};
use crate::runtime::{last_failure, take_launches};
use crate::tensors::{Match, Tensors};

/// The same as `Problem` in cutlass/gemm.cuh.
#[repr(C)]
struct Problem {
    rows: [i32; 2],
    k: i32,
    codes: [usize; 2],
    scales: [usize; 2],
    arranged_scales: [usize; 2],
    out: usize,
}

unsafe extern "C" {
    fn cutlass_sm100_nvfp4(problem: &Problem) -> i32;
    fn cutlass_sm100_mxfp8(problem: &Problem) -> i32;
    fn cutlass_sm100_mxfp4_by_mxfp8(problem: &Problem) -> i32;
    fn cutlass_sm120_nvfp4(problem: &Problem) -> i32;
    fn cutlass_sm120_mxfp8(problem: &Problem) -> i32;
    fn cutlass_sm120_mxfp4_by_mxfp8(problem: &Problem) -> i32;
}

/// The rows of A and of B. Neither is a whole number of tiles, and there are more tiles than one cluster
/// takes at once.
const ROWS: [usize; 2] = [520, 1064];
const K: usize = 1408;

/// Decodes a normal E4M3 code, straight from the format's definition.
fn e4m3(code: u8) -> f64 {
    (1. + f64::from(code & 7) / 8.)
        * 2f64.powi(i32::from(code >> 3 & 15) - 7)
        * if code < 0x80 { 1. } else { -1. }
}

fn e2m1(code: u8) -> f64 {
    [0., 0.5, 1., 1.5, 2., 3., 4., 6.][usize::from(code & 7)] * if code & 8 == 0 { 1. } else { -1. }
}

/// Makes a random matrix. Returns the addresses of its codes and its scales, and its values. The values have
/// so few bits that each sum is exact.
fn matrix(tensors: &mut Tensors, format: Format, rows: usize) -> ([Address; 2], Vec<f64>) {
    let (random, is_nvfp4, block) = (&mut tensors.random, format == Nvfp4, format.block().unwrap());
    let code = |_| if format == Mxfp8 { random.u8(0x30..0x48) | random.u8(..) & 0x80 } else { random.u8(..) };
    let codes: Vec<u8> = (0..format.bytes(rows * K)).map(code).collect();
    let scales: Vec<u8> =
        (0..rows * K / block).map(|_| random.u8(if is_nvfp4 { 0x30..0x40 } else { 126..129 })).collect();
    let value = |index: usize| {
        let code =
            if format == Mxfp8 { e4m3(codes[index]) } else { e2m1(codes[index / 2] >> (index % 2 * 4)) };
        let scale = scales[index / block];
        code * if is_nvfp4 { e4m3(scale) } else { 2f64.powi(i32::from(scale) - 127) }
    };
    let values = (0..rows * K).map(value).collect();
    ([codes, scales].map(|bytes| tensors.input(bytes.len(), |_, index| [bytes[index]])), values)
}

fn check(card: Card, formats: [Format; 2], multiply: unsafe extern "C" fn(&Problem) -> i32) {
    CONTEXT.set(card.ordinal() + 1);
    let mut tensors = Tensors::default();
    let [(a, a_values), (b, b_values)] = [0, 1].map(|side| matrix(&mut tensors, formats[side], ROWS[side]));
    let problem = Problem {
        rows: ROWS.map(|rows| rows as i32),
        k: K as i32,
        codes: [a[0].0, b[0].0],
        scales: [a[1].0, b[1].0],
        arranged_scales: ROWS.map(|rows| tensors.input(rows.next_multiple_of(128) * K / 16, |_, _| [0]).0),
        out: tensors.output(ROWS[0] * ROWS[1], Match::Exactly).0,
    };
    // SAFETY: each tensor has at least the size that the problem gives it.
    let status = unsafe { multiply(&problem) };
    assert_eq!((status, last_failure(), take_launches().len()), (0, String::new(), 1));
    for (index, got) in tensors.results().remove(0).into_iter().enumerate() {
        let (row, column) = (index / ROWS[1], index % ROWS[1]);
        let sum: f64 = a_values[row * K..][..K].iter().zip(&b_values[column * K..]).map(|(a, b)| a * b).sum();
        assert_eq!(got, bf16::from_f32(sum as f32).to_f32(), "in row {row} and column {column}");
    }
}

#[test]
fn nvfp4_on_sm100() {
    check(SM100, [Nvfp4; 2], cutlass_sm100_nvfp4);
}

#[test]
fn mxfp8_on_sm100() {
    check(SM100, [Mxfp8; 2], cutlass_sm100_mxfp8);
}

#[test]
fn nvfp4_on_sm120() {
    check(SM120, [Nvfp4; 2], cutlass_sm120_nvfp4);
}

#[test]
fn mxfp8_on_sm120() {
    check(SM120, [Mxfp8; 2], cutlass_sm120_mxfp8);
}

#[test]
fn mxfp4_by_mxfp8_on_sm100() {
    check(SM100, [Mxfp4, Mxfp8], cutlass_sm100_mxfp4_by_mxfp8);
}

#[test]
fn mxfp4_by_mxfp8_on_sm120() {
    check(SM120, [Mxfp4, Mxfp8], cutlass_sm120_mxfp4_by_mxfp8);
}
