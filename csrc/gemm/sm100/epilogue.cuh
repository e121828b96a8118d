// CUTLASS's epilogue for each kernel: it scales the accumulators, rounds them to BF16, and may run an
// activation. It has run in an interpreter, not on the chip.
#pragma once

#include "gemm/sm100/activation.cuh"

namespace prime_kernels::gemm::sm100 {

template <template <class> class Operation, class Result, class... Inputs>
using Computed =
    fusion::Sm90EVT<fusion::Sm90Compute<Operation, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
                    Inputs...>;

template <class Result, class Left, class Right>
using Product = Computed<cutlass::multiplies, Result, Left, Right>;

// These two nodes load the global scales of the weights and of the tokens. The operands are swapped, so
// CUTLASS calls the weights' scales a column. A group starts at any row, so the loads assume no alignment.
// The `bool` stride is false if an expert has one scale for all its columns.
template <class BlockTile>
using WeightScales =
    fusion::Sm90ColBroadcast<0, BlockTile, float*, float, cute::Stride<bool, cute::_0, cute::_0>, 1>;

template <class BlockTile>
using TokenScales =
    fusion::Sm90RowBroadcast<0, BlockTile, float*, float, cute::Stride<cute::_0, cute::_1, cute::_0>, 1>;

// Each of the next three structs has a `Tree` that turns accumulators into BF16, and `describe`, which fills
// in the tree's arguments. A node's arguments are those of its children, in order, and then its own.

struct Unscaled {
  using Tree = Computed<cutlass::epilogue::thread::Identity, cutlass::bfloat16_t, fusion::Sm90AccFetch>;

  template <class Groups>
  static void describe(typename Tree::Arguments&, const PkGemm&, Groups*) {}
};

// Applies the weight's global scale, and then the token's.
template <class BlockTile>
struct BothGlobalScales {
  using Tree = Product<cutlass::bfloat16_t, TokenScales<BlockTile>,
                       Product<float, WeightScales<BlockTile>, fusion::Sm90AccFetch>>;

  template <class Groups>
  static void describe(typename Tree::Arguments& tree, const PkGemm& gemm, Groups* groups) {
    tree.op_0.ptr_row = groups->cutlass_b.global_scales;
    tree.op_1.op_0.ptr_col = groups->cutlass_a.global_scales;
    cute::get<0>(tree.op_1.op_0.dCol) = gemm.b.per_row_global_scales;
  }
};

// For BF16 weights that may have been decoded from NVFP4. Decoded weights have global scales, and are
// kDecodeShortfall times too small. The factors are multiplied in the order of Nvfp4GlobalScales
// (gemm/scaling.cuh), so that the result rounds as in the portable kernels. For any other weights, both
// factors are 1.
template <class BlockTile>
struct DecodedWeightScales {
  using Tree = Product<cutlass::bfloat16_t,
                       Product<float, WeightScales<BlockTile>, fusion::Sm90ScalarBroadcast<float>>,
                       fusion::Sm90AccFetch>;

  template <class Groups>
  static void describe(typename Tree::Arguments& tree, const PkGemm& gemm, Groups* groups) {
    auto& scales = tree.op_0.op_0;
    scales.ptr_col = gemm.b.global_scales ? groups->cutlass_a.global_scales : nullptr;
    scales.null_default = 1.f;
    cute::get<0>(scales.dCol) = gemm.b.per_row_global_scales;
    tree.op_0.op_1.scalars[0] = gemm.b.global_scales ? nvfp4::kDecodeShortfall : 1;
  }
};

// CUTLASS's collective epilogue, except that it stores only `GroupShapes::stored` of each group.
template <class Collective>
struct ClippedEpilogue : Collective {
  static_assert(
      std::is_same_v<typename Collective::SmemLayoutAtomD, SubtileAtom<typename Collective::EpilogueTile>>);

  using Collective::Collective;

  template <bool kIsLoad>
  __device__ __forceinline__ void tensormaps_perform_update(typename Collective::TensorMapStorage& shared,
                                                            const typename Collective::Params& params,
                                                            const cute::TmaDescriptor* map,
                                                            const GroupShapes& shapes, int group) {
    Collective::template tensormaps_perform_update<kIsLoad>(shared, params, map, shapes.stored(), group);
  }
};

}  // namespace prime_kernels::gemm::sm100
