// The gated delta rule of a delta-net layer, or Mamba-2's scan, and then each head's norm and gate.
//
// A value head's state S is a KEY_DIM × VALUE_DIM matrix. A token's key k is scaled to length 1, and its query q to
// length 1 / sqrt(KEY_DIM). Then, with its value v:
//   S = decay · S
//   S = S + k · (β · (v − Sᵀ k))ᵀ
//   result = Sᵀ q
// With MAMBA2, neither k nor q is scaled, S gains k · (β · v)ᵀ, and skip · v is added to the result.
//
// Layout: the states are [slot][value head][KEY_VECTORS][VALUE_DIM][4], where a vector is four key dimensions.
// Grid: x runs over value heads, and y over spans.
//
// With DECODING each span is one token. The two cases have an entry point each, whose file gives its order of sums.

#if DECODING
    #include "recurrent/delta_decode.wgsl"
#else
    #include "recurrent/delta_prefill.wgsl"
#end
