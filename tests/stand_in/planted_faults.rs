//! The interpreter must notice a fault in a kernel. Each test plants a fault by editing the real PTX, and
//! runs a problem that passes without the edit.

use prime_kernels::format::Format::{self, Bf16, Mxfp8, Nvfp4};
use prime_kernels::problem::Product;

use crate::assert_says;
use crate::cards::{Behavior, Card, SM100, SM120};
use crate::problems::Problem;
use crate::ptx::{Fault, plant};
use crate::tensors::lowering;

/// Runs a GEMM, which must pass without `fault` and fail with it. Returns the message of the failure.
fn outcome(card: Card, formats: [Format; 2], fault: Fault) -> String {
    let problem = Problem {
        formats,
        product: Product::Forward { k: 544 },
        sizes: &[290, 0, 133],
        padding: 0,
        columns: 520,
    };
    plant(None);
    problem.compare_with_cpu(card.backend()).unwrap();
    plant(Some(fault));
    let message = problem.compare_with_cpu(card.backend()).expect_err("the fault went unnoticed");
    assert!(
        !message.contains("does not know") && !message.contains("is not"),
        "the edit is not PTX: {message}"
    );
    message
}

fn is_multiply(line: &str) -> bool {
    line.contains("mma.sync") || line.contains("tcgen05.mma")
}

fn remove(lines: &mut [String], opcode: &str) {
    lines.iter_mut().filter(|line| line.contains(opcode)).for_each(String::clear);
}

/// Makes the last `count` mbarrier waits before each line that `is_wanted` succeed at once.
fn drop_waits_before(lines: &mut [String], count: usize, is_wanted: fn(&str) -> bool) {
    let mut left = 0;
    for line in lines.iter_mut().rev() {
        left = if is_wanted(line) { count } else { left };
        if let Some((label, wait)) = line.split_once("mbarrier.try_wait").filter(|_| left > 0) {
            let predicate = wait.split([' ', ',']).nth(1).unwrap();
            (*line, left) = (format!("{label} mov.pred {predicate}, 1;"), left - 1);
        }
    }
}

/// Splits each block-scaled multiply at its commas, and lets `edit` change the pieces. `tcgen05.mma` has
/// seven pieces, with the scales at 4 and 5. `mma.sync` ends with
/// `a_scales, {byte, thread}, b_scales, {byte, thread}`.
fn edit_scaled_multiplies(lines: &mut [String], edit: fn(&mut [String])) {
    for line in lines.iter_mut().filter(|line| line.contains("block_scale")) {
        let mut pieces: Vec<String> = line.split(',').map(String::from).collect();
        edit(&mut pieces);
        *line = pieces.join(",");
    }
}

fn swap_the_scales(lines: &mut [String]) {
    edit_scaled_multiplies(lines, |pieces| match pieces.len() {
        7 => pieces.swap(4, 5),
        count => pieces.swap(count - 6, count - 3),
    });
}

#[test]
fn a_multiply_that_does_not_wait_for_its_operands() {
    outcome(SM120, [Nvfp4; 2], |lines| drop_waits_before(lines, 1, is_multiply));
    // CUTLASS waits for a stage, looks ahead to the next, and then waits for its accumulator, so three waits
    // have to go.
    outcome(SM100, [Nvfp4; 2], |lines| drop_waits_before(lines, 3, is_multiply));
    assert_says(&outcome(SM120, [Bf16, Nvfp4], |lines| remove(lines, "cp.async.wait_group")), &["differ"]);
}

#[test]
fn an_epilogue_that_does_not_wait_for_the_multiplies() {
    outcome(SM100, [Nvfp4; 2], |lines| drop_waits_before(lines, 1, |line| line.contains("tcgen05.ld")));
}

#[test]
fn a_load_that_does_not_wait_for_its_stage_to_be_free() {
    outcome(SM120, [Mxfp8; 2], |lines| {
        drop_waits_before(lines, 1, |line| line.contains("mbarrier.arrive.expect_tx"))
    });
}

#[test]
fn a_result_that_is_overwritten_before_it_is_stored() {
    for card in [SM100, SM120] {
        assert_says(
            &outcome(card, [Nvfp4; 2], |lines| remove(lines, "cp.async.bulk.wait_group")),
            &["differ"],
        );
    }
}

#[test]
fn swapped_scales_and_a_wrong_selector() {
    for card in [SM100, SM120] {
        assert_says(&outcome(card, [Nvfp4; 2], swap_the_scales), &["differ"]);
    }
    // Sets `byte` to 1 in B's selector `{byte, thread}`.
    let wrong_byte: Fault =
        |lines| edit_scaled_multiplies(lines, |pieces| pieces[pieces.len() - 2] = "{1".into());
    assert_says(&outcome(SM120, [Mxfp8; 2], wrong_byte), &["differ"]);
}

#[test]
fn scales_at_a_wrong_offset() {
    let in_tensor_memory: Fault =
        |lines| edit_scaled_multiplies(lines, |pieces| pieces[4] = pieces[4].replace(']', "+1]"));
    assert_says(&outcome(SM100, [Mxfp8; 2], in_tensor_memory), &["differ"]);
    // In the mainloop, the only words that are loaded one at a time are scales.
    let in_shared_memory: Fault = |lines| {
        for index in 0..lines.len().saturating_sub(8) {
            if lines[index].contains("ld.shared.u32")
                && lines[index..index + 8].iter().any(|line| is_multiply(line))
            {
                let load = lines[index].trim_end_matches("];");
                let (start, offset) = load.split_once('+').unwrap_or((load, "0"));
                lines[index] = format!("{start}+{}];", offset.parse::<i64>().unwrap() + 4);
            }
        }
    };
    assert_says(&outcome(SM120, [Nvfp4; 2], in_shared_memory), &["differ"]);
}

#[test]
fn a_missing_arrival_is_a_deadlock_that_names_the_kernel_and_the_lines() {
    let message = outcome(SM100, [Nvfp4; 2], |lines| remove(lines, "tcgen05.commit"));
    assert_says(&message, &["GroupedGemm", "deadlock", ".ptx:", "(mbarrier.try_wait"]);
}

#[test]
fn the_first_run_finds_a_fault_and_gives_way() {
    plant(Some(swap_the_scales));
    for major in [10, 12] {
        assert_says(&first_run_warning(major, 4), &["grouped_nvfp4_gemm", "differ from sm80's"]);
    }
}

#[test]
fn the_first_run_finds_a_fault_that_only_mxfp4_has() {
    let in_its_own_file: Fault = |lines| {
        if lines.iter().any(|line| line.contains("GroupedGemmIL8PkFormat7E")) {
            swap_the_scales(lines);
        }
    };
    let in_its_instruction: Fault =
        |lines| lines.iter_mut().for_each(|line| *line = line.replace("e2m1.e4m3", "e4m3.e4m3"));
    for (major, fault) in [(10, in_its_own_file), (12, in_its_instruction)] {
        plant(Some(fault));
        assert_says(&first_run_warning(major, 2), &["Mxfp4 weights by Mxfp8", "differ from sm80's"]);
    }
}

#[test]
fn the_first_run_finds_a_fault_in_a_fused_activation() {
    plant(Some(|lines| {
        if lines.iter().any(|line| line.contains("tcgen05.mma")) {
            lines.iter_mut().for_each(|line| *line = line.replace("ex2.approx", "rcp.approx"));
        }
    }));
    assert_says(
        &first_run_warning(11, 4),
        &["in the activation after", "differ from those of the unfused pass"],
    );
}

/// Runs the first run on a card that is kept for planted faults, and checks that `sm80` takes over.
fn first_run_warning(major: u32, multiprocessors: u32) -> String {
    let card = Card { major, multiprocessors, behavior: Behavior::RunsPlantedFault };
    let mut lowering = lowering(card.backend());
    let warning = lowering.check_gemms().unwrap().unwrap();
    assert_eq!(lowering.queue.backend.name(), "sm80");
    warning
}
