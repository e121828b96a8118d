//! Tests the interpreter on small kernels, for what the real kernels cannot show: each kind of error, and the
//! order of events.

use ptx_interpreter::{Allocation, Kernel, Launch, Module, Result};

/// Runs `body` as a kernel of two warps on the 64 words 0 to 63, and returns those words afterwards. `%r0`
/// holds `%tid.x`, `%rd0` the address of the thread's word, and `%r1` that of its word in shared memory. The
/// body starts on line 11 of the PTX.
fn run(body: &str, seed: u64) -> Result<Vec<u32>> {
    let ptx = format!(
        ".entry small(
            .param .u64 words
        )
        {{
            .reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .pred %p<9>;
            .shared .align 8 .b8 room[256];
            mov.u32 %r0, %tid.x;
            ld.param.u64 %rd0, [words];
            mad.wide.u32 %rd0, %r0, 4, %rd0;
            mad.lo.u32 %r1, %r0, 4, room;
            {body}
            ret;
        }}"
    );
    let words = Allocation::of((0..64u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>().as_slice());
    let parameters = words.address().to_le_bytes().to_vec();
    let launch = Launch {
        grid: [1; 3],
        cluster: [1; 3],
        block: [64, 1, 1],
        dynamic_shared_bytes: 0,
        parameters,
        seed,
        reciprocal: None,
    };
    Kernel::new(&Module::new("small.ptx", &ptx), "small")?.run(&launch)?;
    Ok(words.to_vec().as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
}

#[test]
fn an_error_names_the_kernel_and_the_line() {
    let cases = [
        ("frobnicate.b32 %r2, %r0;", "does not know this instruction"),
        ("add.sat.s32 %r2, %r0, 1;", "does not know .sat"),
        ("st.global.u32 [%rd0+4], %r0;", "out of bounds in global memory"),
        ("ld.shared.u32 %r2, [%r1+4];", "out of bounds in 1280 bytes of shared memory"),
        ("ld.global.u32 %r2, [%rd0+2];", "not aligned"),
        ("mbarrier.arrive.shared.b64 _, [room];", "no mbarrier has been initialized"),
        ("bar.sync 1, 96;", "deadlock"),
        ("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [0];", "tensor memory"),
        ("trap;", "trapped"),
    ];
    for (body, cause) in cases {
        let message = run(body, 0).unwrap_err();
        assert!(
            message.starts_with("small, ") && message.contains("small.ptx:11 ") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn a_copy_is_poison_until_it_is_waited_for() {
    let copy = |wait| {
        let start = "cp.async.ca.shared.global [%r1], [%rd0], 4; cp.async.commit_group;";
        run(&format!("{start} {wait} ld.shared.u32 %r2, [%r1]; st.global.u32 [%rd0], %r2;"), 0).unwrap()
    };
    assert!(copy("cp.async.wait_group 0;").into_iter().eq(0..64));
    assert_eq!(copy("cp.async.wait_group 1;"), [u32::MAX; 64]);
}

#[test]
fn warps_that_skip_a_barrier_race_and_the_seed_decides_how() {
    let exchange = |barrier: &str, seed| {
        let read = "xor.b32 %r2, %r0, 32; mad.lo.u32 %r2, %r2, 4, room; ld.shared.u32 %r2, [%r2];";
        run(&format!("st.shared.u32 [%r1], %r0; {barrier} {read} st.global.u32 [%rd0], %r2;"), seed).unwrap()
    };
    let want: Vec<u32> = (0..64).map(|thread| thread ^ 32).collect();
    assert!((0..8).all(|seed| exchange("bar.sync 0;", seed) == want));
    assert!((0..8).any(|seed| exchange("", seed) != exchange("", 0)));
    assert!((0..8).all(|seed| exchange("", seed) == exchange("", seed)));
}

#[test]
fn lanes_that_part_meet_again_at_a_shuffle() {
    let count_to_own_index =
        "mov.u32 %r2, 0; again: add.u32 %r2, %r2, 1; setp.le.u32 %p1, %r2, %r0; @%p1 bra again;";
    let got = run(
        &format!("{count_to_own_index} shfl.sync.bfly.b32 %r2, %r2, 1, 31, -1; st.global.u32 [%rd0], %r2;"),
        0,
    );
    assert!(got.unwrap().into_iter().eq((0..64).map(|thread| (thread ^ 1) + 1)));
}

/// Few kernels use these instructions, so the tests of real kernels might miss a mistake in them. Each
/// expected result is thread 1's.
#[test]
fn rare_instructions_follow_the_manual() {
    let cases = [
        ("shf.l.wrap.b32 %r2, 0xAB000000, 0x123456, 40;", 0x1234_56AB),
        ("shf.r.clamp.b32 %r2, 1, 2, 40;", 2),
        ("lop3.b32 %r2, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("bfi.b32 %r2, 0xAB, 0xFFFF, 4, 8;", 0xFABF),
        ("bfe.s32 %r2, 0xB0, 4, 4;", -5i32 as u32),
        ("clz.b32 %r2, 0x10000;", 15),
        ("dp4a.u32.s32 %r2, 0x80FF, 0x02FF, 7;", 8),
        ("redux.sync.add.u32 %r2, %r0, -1;", 496),
        ("and.b32 %r3, %r0, 15; match.any.sync.b32 %r2, %r3, -1;", 0x2_0002),
        ("cvt.rni.s32.f32 %r2, 0fC0200000;", -2i32 as u32),
    ];
    for (body, want) in cases {
        assert_eq!(run(&format!("{body} st.global.u32 [%rd0], %r2;"), 0).unwrap()[1], want, "{body}");
    }
}
