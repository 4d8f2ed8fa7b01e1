// Chooses each row's experts: `top_k` numbers, best first, then their weights. Grid: a block a row.

var<workgroup> ranks: array<u32, EXPERTS>;

fn weight_of(score: f32, peak: f32, total: f32) -> f32 {
    return select(exp(score - peak) / total, logistic(1.0, score), a.sigmoid == 1u);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    if block.x >= count_of(a.count_index) { return; }
    let start = block.x * EXPERTS;
    var best = 0u;
    for (var e = thread; e < EXPERTS; e += THREADS) {
        let score = float_at(a.scores, start + e);
        best = max(best, select(rank_of(score), NONE, magnitude(vec4(score)) >= INFINITE));
    }
    best = block_max(thread, best);
    // A score that is not finite makes this NaN, and so the weights, so that the fault reaches the logits.
    let peak = bitcast<f32>(select(~best, best & 0x7FFFFFFFu, best >> 31u == 1u));
    var total = 0.0;
    for (var e = thread; e < EXPERTS; e += THREADS) { total += exp(float_at(a.scores, start + e) - peak); }
    total = block_sum(thread, total);
    for (var e = thread; e < EXPERTS; e += THREADS) {
        let score = float_at(a.scores, start + e);
        ranks[e] = rank_of(select(score, weight_of(score, peak, total) + float_or(a.bias, e, 0.0), a.bias.x != 0u));
    }
    workgroupBarrier();

    // An expert's place is the number of those that beat it.
    let results = block.x * 2u * a.top_k;
    var kept = 0.0;
    for (var e = thread; e < EXPERTS; e += THREADS) {
        var place = 0u;
        for (var other = 0u; other < EXPERTS; other++) { place += u32(ranks[other] > ranks[e] || (ranks[other] == ranks[e] && other < e)); }
        if place >= a.top_k { continue; }
        put(a.out, results + place, f32(e));
        kept += weight_of(float_at(a.scores, start + e), peak, total);
    }
    kept = block_sum(thread, kept);
    storageBarrier();
    for (var k = thread; k < a.top_k; k += THREADS) {
        let weight = weight_of(float_at(a.scores, start + u32(float_at(a.out, results + k))), peak, total);
        put(a.out, results + a.top_k + k, select(weight * a.scale / select(1.0, kept, a.renormalize == 1u), peak, best == NONE));
    }
}
