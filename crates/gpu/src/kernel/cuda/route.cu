// Chooses each row's experts: `top_k` numbers, best first, then their weights. Grid: a warp a row.

constexpr int HELD = (EXPERTS + 31) / 32;

KERNEL(THREADS, 1) {
    const u32 row = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32, count = count_of(a.batch, a.count_index);
    await_inputs(a.batch);
    if (row >= count) return;
    float scores[HELD], weights[HELD], peak = MINUS_INFINITY, total = 0, kept = 0;
    u32 ranks[HELD];
    bool finite = true;
    auto real = [&](int i) { return lane + 32 * i < EXPERTS; };
    UNROLL for (int i = 0; i < HELD; i++) {
        scores[i] = real(i) ? a.scores[row * EXPERTS + lane + 32 * i] : MINUS_INFINITY;
        peak = fmaxf(peak, scores[i]), finite &= !real(i) || isfinite(scores[i]);
    }
    peak = lanes_max(peak);
    UNROLL for (int i = 0; i < HELD; i++) weights[i] = expf(scores[i] - peak), total += weights[i];
    total = lanes_sum(total);
    UNROLL for (int i = 0; i < HELD; i++) {
        weights[i] = a.sigmoid ? 1 / (1 + expf(-scores[i])) : weights[i] / total;
        // Bits that order as the numbers do; 0 is left for an expert that is taken or does not exist.
        const u32 bits = __float_as_uint((a.bias && real(i) ? weights[i] + a.bias[lane + 32 * i] : scores[i]) + 0.0f);
        ranks[i] = real(i) ? max(bits >> 31 ? ~bits : bits | 0x80000000, 1u) : 0;
    }
    float* out = a.out + row * 2 * a.top_k;
    for (u32 k = 0; k < a.top_k; k++) {
        u64 best = 0;
        UNROLL for (int i = 0; i < HELD; i++) best = max(best, (u64)ranks[i] << 32 | ~(lane + 32 * i));
        const u32 expert = ~(u32)lanes_max(best);
        UNROLL for (int i = 0; i < HELD; i++)
            if (expert == lane + 32 * i) ranks[i] = 0, kept += weights[i], out[k] = expert, out[a.top_k + k] = weights[i];
    }
    kept = lanes_sum(kept);
    // A score that is not finite makes the weights NaN, so that the fault reaches the logits.
    const float factor = !__all_sync(NONE, finite) ? __uint_as_float(0x7FC00000) : a.renormalize ? a.scale / kept : a.scale;
    __syncwarp();
    for (u32 k = lane; k < a.top_k; k += 32) out[a.top_k + k] *= factor;
}
