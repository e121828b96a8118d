//! Compares every GEMM that Blackwell runs with the CPU's. Where the sums are exact and no activation
//! follows, the results must be equal.

use prime_kernels::format::Format::{self, Bf16, E4m3, E5m2, Fp8Block, Mxfp4, Mxfp8, Nvfp4, RoundedNvfp4};
use prime_kernels::format::activation::Activation;
use prime_kernels::format::nvfp4::Recipe;
use prime_kernels::problem::{
    Address, Backward, Bounded, DOT_VALUES, Epilogue, Gather, Gemm, Layout, LowRank, Product, Rows,
};
use prime_kernels::registry::GpuPath;

use crate::cards::{Card, SM100, SM120};
use crate::problems::Problem;
use crate::runtime::{Launch, take_launches};
use crate::tensors::{Match, Tensors, compare_with_cpu};
use crate::{assert_launched_all, on_each_blackwell};

/// Each routing has the rows of every group, and the rows of padding after them. On sm_100 the mean group
/// picks the tile. On sm_120 the rows that are left for a group's last tile decide how much of that tile is
/// computed.
const ROUTINGS: [(&[usize], usize); 5] = [
    (&[3, 0, 70, 1, 0, 33, 130], 5),
    (&[0, 129, 64, 0, 230], 0),
    (&[0, 517, 0, 97], 11),
    (&[0, 0], 9),
    (&[0, 0, 0], 0),
];
/// Neither K nor the columns are a whole number of tiles. K is long enough to wrap around the pipeline's ring
/// of stages, even in NVFP4.
const K: usize = 800;
const COLUMNS: usize = 328;

fn problem(formats: [Format; 2], product: Product, (sizes, padding): (&[usize], usize)) -> Problem<'_> {
    Problem { formats, product, sizes, padding, columns: COLUMNS }
}

on_each_blackwell!(the_chips_own_kernels);
fn the_chips_own_kernels(card: Card) {
    let products = [
        (Nvfp4, Product::Forward { k: K }),
        (Mxfp8, Product::Forward { k: K }),
        (Mxfp8, Product::TransposedWeightGradient { out_rows: 264 }),
        (Bf16, Product::Forward { k: 200 }),
        (Bf16, Product::InputGradient { k: 200 }),
        (Bf16, Product::WeightGradient { out_rows: 264 }),
    ];
    for (format, product) in products {
        for routing in ROUTINGS {
            problem([format; 2], product, routing).compare_with_cpu(card.backend()).unwrap();
        }
    }
    // CUTLASS takes MXFP4 only if K is a multiple of 128.
    let k = if card == SM120 { K } else { K.next_multiple_of(128) };
    for routing in ROUTINGS {
        problem([Mxfp8, Mxfp4], Product::Forward { k }, routing).compare_with_cpu(card.backend()).unwrap();
    }
    for formats in [[Nvfp4; 2], [Mxfp8; 2], [Bf16; 2], [Mxfp8, Mxfp4]] {
        with_fusions(card, formats);
    }
    quantizing_their_rows(card);
    assert_launched_all(card, |name| name.contains("gemm5sm100") || name.contains("5sm120"));
}

/// Checks GEMMs with a gather, an activation, LoRA, a quantized result and a derivative. sm_120 fuses all of
/// these. sm_100 fuses only the activations and derivatives that epilogues.rs covers, and runs the rest as
/// passes.
fn with_fusions(card: Card, formats: [Format; 2]) {
    let k = if formats[1] == Mxfp4 { 256 } else { 288 };
    let forward = Problem { columns: 384, ..problem(formats, Product::Forward { k }, ROUTINGS[2]) };
    let check = |problem: Problem, add: &dyn Fn(&mut Gemm, &mut Tensors)| {
        problem.compare_with(card.backend(), add).unwrap()
    };
    check(forward, &|gemm, tensors| {
        gather(gemm, tensors);
        activate(gemm, tensors, Activation::SwiGlu);
    });
    check(forward, &|gemm, tensors| {
        let (shape, rank) = (gemm.shape, 16);
        let [inner, outer] =
            [shape.rows, shape.groups * shape.columns].map(|rows| tensors.eighths(rows * rank));
        gemm.low_rank = Some(LowRank { inner, outer, rank, adapters: None });
    });
    let ungated = Problem { sizes: &[0, 300, 97], columns: 136, ..forward };
    check(ungated, &|gemm, tensors| activate(gemm, tensors, Activation::Gelu));
    let dense = Problem { sizes: &[600], padding: 0, ..forward };
    check(dense, &activate_a_dense_layer);
    check(dense, &quantize_the_result);
    let product = match formats[1] {
        // MXFP8's input gradient is a forward product, by the transposed weights.
        Mxfp8 => forward.product,
        Bf16 => Product::InputGradient { k },
        _ => return,
    };
    for (problem, activation) in [(forward, Activation::SwiGlu), (ungated, Activation::TanhGelu)] {
        check(Problem { product, ..problem }, &|gemm, tensors| differentiate(gemm, tensors, activation));
    }
}

#[test]
fn the_weights_shape_alone_decides_whether_cutlass_takes_mxfp4() {
    for (k, takes) in [(256, true), (192, false), (160, false)] {
        for sizes in [&[1, 0, 2], &[0, 300, 97]] {
            let problem =
                Problem { columns: 72, ..problem([Mxfp8, Mxfp4], Product::Forward { k }, (sizes, 0)) };
            // These codes start 16 bytes past a multiple of 32, where TMA cannot spread them out.
            let misalign = |gemm: &mut Gemm, tensors: &mut Tensors| {
                let bytes = sizes.len() * problem.columns * k / 2;
                gemm.b.data = Address(tensors.input(16 + bytes, |random, _| [random.u8(..)]).0 + 16);
            };
            problem.compare_with(SM100.backend(), misalign).unwrap();
            assert_eq!(take_launches().iter().any(Launch::is_cutlass), takes, "{problem:?}");
        }
    }
}

pub fn gather(gemm: &mut Gemm, tensors: &mut Tensors) {
    const TOKENS: usize = 150;
    let stored = Layout { rows: Rows::Grouped { groups: 1, rows: TOKENS }, ..gemm.shape.layouts()[0] };
    let sources = tensors.input(gemm.shape.rows, |random, _| random.i32(0..TOKENS as i32).to_le_bytes());
    gemm.a = tensors.operand(stored, &[TOKENS]);
    gemm.gather = Some(Gather { sources, rows: TOKENS, is_b: false });
}

pub fn activate(gemm: &mut Gemm, tensors: &mut Tensors, activation: Activation) {
    let (shape, epilogue) = (gemm.shape, Epilogue::activating(activation, gemm.shape.columns).unwrap());
    let (bias, out) = (
        tensors.eighths(shape.groups * shape.columns),
        tensors.output(shape.rows * epilogue.width, Match::Closely),
    );
    gemm.epilogue = Some(Epilogue { bias, out, ..epilogue });
}

fn activate_a_dense_layer(gemm: &mut Gemm, tensors: &mut Tensors) {
    activate(gemm, tensors, Activation::TanhGelu);
    gemm.epilogue = gemm.epilogue.map(|epilogue| Epilogue { is_dense: true, ..epilogue });
}

fn quantize_the_result(gemm: &mut Gemm, tensors: &mut Tensors) {
    let (rows, width) = (gemm.shape.rows, gemm.shape.columns);
    let layout = Layout { format: Nvfp4, rows: Rows::Grouped { groups: 1, rows }, width };
    let (out, bounds) =
        (tensors.quantized_output(layout), tensors.bf16(rows, |random, _| 4. + 60. * random.f32()));
    let bounded = Bounded {
        layout,
        bounds,
        per_row: true,
        block_scales: out.block_scales,
        global_scales: out.global_scales,
    };
    let epilogue = Epilogue::activating(Activation::Identity, width).unwrap();
    gemm.epilogue = Some(Epilogue { out: out.data, is_dense: true, bounded: Some(bounded), ..epilogue });
}

pub fn differentiate(gemm: &mut Gemm, tensors: &mut Tensors, activation: Activation) {
    let (rows, width) = (gemm.shape.rows, gemm.shape.columns);
    let hidden_width = activation.inputs() * width;
    let backward = Backward {
        hidden: tensors.eighths(rows * hidden_width),
        used: Address::default(),
        row_weights: tensors.powers_of_two(rows),
        grad_hidden: tensors.output(rows * hidden_width, Match::Closely),
        dots: tensors.output(rows * width.div_ceil(DOT_VALUES), Match::CloselyInFp32),
    };
    let epilogue = Epilogue::activating(activation, hidden_width).unwrap();
    let out = tensors.output(rows * width, Match::Closely);
    gemm.epilogue = Some(Epilogue { out, backward: Some(backward), ..epilogue });
}

/// Checks GEMMs whose A is still in BF16. On sm_100, the kernel that writes CUTLASS's arguments also
/// quantizes a rollout's rows to NVFP4. It leaves the padding of their scales unwritten, which is NaN here,
/// so the test fails if the padding reaches a result.
fn quantizing_their_rows(card: Card) {
    let recipes = crate::quantizers::nvfp4_recipes().map(|recipe| (Nvfp4, recipe, ROUTINGS[0]));
    let plain = Recipe::new(false, "flashinfer", 448, "mae").unwrap();
    let others = [(Nvfp4, ROUTINGS[2]), (Mxfp8, ROUTINGS[0]), (Mxfp8, ROUTINGS[2])];
    for (format, recipe, routing) in recipes.chain(others.map(|(format, routing)| (format, plain, routing))) {
        let problem = Problem { columns: 72, ..problem([format; 2], Product::Forward { k: 288 }, routing) };
        let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
            let shape = problem.shape();
            let [a, b] = shape.layouts();
            let operands =
                [Layout { format: Bf16, ..a }, b].map(|layout| tensors.operand(layout, problem.sizes));
            let out = tensors.output(shape.rows * shape.columns, Match::Closely);
            let gemm = Gemm { out, ..Gemm::new(shape, tensors.offsets(problem.sizes), operands) };
            // SAFETY: the shape gave each tensor its size.
            unsafe { lowering.quantize_and_multiply(gemm, recipe, false) }
        });
        outcome.unwrap_or_else(|error| panic!("{problem:?}, {recipe:?}: {error}"));
    }
}

on_each_blackwell!(the_portable_kernels);
/// Blackwell runs the portable kernels for every pair of formats that its own kernels do not take, and for
/// every GEMM if its own kernels fail their first run.
fn the_portable_kernels(card: Card) {
    let portable = card.backend_on(GpuPath::Sm80);
    let few_rows: [(&[usize], usize); 3] =
        [(&[1, 0, 2], 0), (&[0, 39, 1, 8, 3, 0, 17, 2, 9, 5, 1, 12], 2), ROUTINGS[0]];
    for formats in [[Bf16; 2], [Bf16, Nvfp4], [Bf16, Mxfp8], [Bf16, Mxfp4], [Mxfp8, RoundedNvfp4]] {
        for routing in few_rows.into_iter().chain([ROUTINGS[2]]) {
            let forward = problem(formats, Product::Forward { k: 288 }, routing);
            forward.compare_with_cpu(portable).unwrap();
            let fused = |gemm: &mut Gemm, tensors: &mut Tensors| {
                gather(gemm, tensors);
                activate(gemm, tensors, Activation::SwiGlu);
            };
            Problem { columns: 256, ..forward }.compare_with(portable, fused).unwrap();
        }
    }
    for format in [Bf16, Nvfp4, Mxfp8, Mxfp4] {
        let gradient = problem([Bf16, format], Product::InputGradient { k: 136 }, ROUTINGS[0]);
        let backend = if format == Bf16 { portable } else { card.backend() };
        Problem { columns: 160, ..gradient }.compare_with_cpu(backend).unwrap();
    }
    for sizes in [&[9], &[300]] {
        let forward = Problem { columns: 136, ..problem([Bf16; 2], Product::Forward { k: 96 }, (sizes, 0)) };
        let backward = Problem { product: Product::InputGradient { k: 96 }, ..forward };
        forward.compare_with(portable, activate_a_dense_layer).unwrap();
        for activation in [Activation::Gelu, Activation::TanhGelu] {
            forward.compare_with(portable, |gemm, tensors| activate(gemm, tensors, activation)).unwrap();
            backward
                .compare_with(portable, |gemm, tensors| differentiate(gemm, tensors, activation))
                .unwrap();
        }
    }
    problem([Bf16; 2], Product::WeightGradient { out_rows: 136 }, ROUTINGS[0])
        .compare_with_cpu(portable)
        .unwrap();
    problem([Mxfp8; 2], Product::TransposedWeightGradient { out_rows: 136 }, ROUTINGS[0])
        .compare_with_cpu(portable)
        .unwrap();
    for routing in few_rows {
        problem([Fp8Block; 2], Product::Forward { k: 288 }, routing)
            .compare_with_cpu(card.backend())
            .unwrap();
    }
    // Weights with few columns, such as LoRA A, have kernels of their own.
    for (columns, routing) in [(16, few_rows[1]), (16, ROUTINGS[2]), (64, ROUTINGS[2])] {
        Problem { columns, ..problem([Bf16; 2], Product::Forward { k: 288 }, routing) }
            .compare_with_cpu(portable)
            .unwrap();
    }
    for (format, rows) in [E4m3, E5m2].into_iter().flat_map(|format| [7, 60, 600].map(|rows| (format, rows)))
    {
        let scales = |gemm: &mut Gemm, tensors: &mut Tensors| {
            (gemm.a.global_scales, gemm.b.global_scales) =
                (tensors.powers_of_two(1), tensors.powers_of_two(1));
        };
        problem([E4m3, format], Product::Forward { k: 288 }, (&[rows], 0))
            .compare_with(card.backend(), scales)
            .unwrap();
    }
    // Plain FP8 has only dense products, which never take the tile of 32 rows.
    let is_unused = |name: &str| name.contains("3fp85Codec") && name.contains("ShapeILi32E");
    assert_launched_all(card, |name| name.contains("_gemm") && !name.contains("5sm1") && !is_unused(name));
}

/// Each row of A holds a single 1, so each result is one weight, and is exact whatever its scale.
#[test]
fn the_portable_kernels_decode_every_code_with_every_scale() {
    const K: usize = 64;
    for format in [Nvfp4, RoundedNvfp4, Mxfp4] {
        // The first routing takes a narrow kernel, and the second the wide one.
        for sizes in [&[K, K], &[2 * K, 3 * K]] {
            let pick_weights = |gemm: &mut Gemm, tensors: &mut Tensors| {
                gemm.a.data =
                    tensors.bf16(gemm.shape.rows * K, |_, index| f32::from(index / K % K == index % K));
                gemm.b.block_scales = tensors.any_scales(gemm.shape.layouts()[1]);
            };
            problem([Bf16, format], Product::Forward { k: K }, (sizes, 0))
                .compare_with(SM120.backend(), pick_weights)
                .unwrap();
        }
    }
}

#[test]
fn two_thread_blocks_of_the_small_narrow_tile_fit_an_sm_of_100_kib() {
    // The driver keeps this much shared memory for each thread block.
    const RESERVED: usize = 1024;
    let sizes = [0, 39, 1, 8, 3, 0, 17, 2, 9, 5, 1, 12];
    for format in [Nvfp4, RoundedNvfp4, Mxfp4, Bf16] {
        let [short, long] = [SM120, SM100].map(|card| {
            // K wraps around either ring of stages.
            Problem { columns: 264, ..problem([Bf16, format], Product::Forward { k: K }, (&sizes, 0)) }
                .compare_with_cpu(card.backend_on(GpuPath::Sm80))
                .unwrap();
            let launch = take_launches().pop().unwrap();
            assert!(launch.kernel.contains("narrow_gemm") && launch.kernel.contains("ShapeILi32ELi128E"));
            launch.shared_bytes + RESERVED
        });
        assert!(2 * short <= SM120.shared_bytes(), "{format:?} takes {short} bytes");
        // A ring is shortened only where it has to be.
        assert_eq!(
            short < long,
            2 * long > SM120.shared_bytes(),
            "{format:?} takes {short} and {long} bytes"
        );
        assert!(format != Nvfp4 || short < long);
    }
}
