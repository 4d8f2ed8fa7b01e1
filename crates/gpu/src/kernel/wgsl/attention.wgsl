// Attention over the paged cache. With DECODING, each span is one row, whose key and value are stored here too.
//
// Grid: x runs over blocks of QUERIES queries of a span (a row has GROUP), y over key/value heads, z over splits of the
// segments. Of a page, a thread takes one key and a quarter of its dimensions, then some dimensions of a quarter of the
// values. Order: pages in turn within a segment, then the quarters, then the segments; the batch has no part in it.

const ENTRIES = 2u * DECODING;

var<workgroup> partial: array<f32, max(QUERIES * THREADS, 4u * PADDED + 4u)>;
var<workgroup> scores: array<f32, QUERIES * PAGE>;
var<workgroup> peaks: array<f32, QUERIES * 4u>;
var<workgroup> value_scales: array<f32, PAGE>;

// Cheaper than `unpack4x8snorm`, which also divides and clamps.
fn widen(bytes: u32) -> vec4<f32> { return vec4<f32>(bitcast<vec4<i32>>(vec4(bytes) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u)); }

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
#if DECODING
    let place = vec2(block.x / blocks_of(GROUP, QUERIES), block.x % blocks_of(GROUP, QUERIES) * QUERIES);
    if place.x >= count_of(COUNT_OF_TOKENS) { return; }
#else
    let place = locate(block.x, GROUP, QUERIES);
#end
    let span = span_at(place.x);
    let first_query = place.y;
    if first_query >= span.row_count * GROUP { return; }
    let last_query = min(first_query + QUERIES, span.row_count * GROUP) - 1u;
    let kv_head = block.y;
    let first_key = first_seen(span.position + first_query / GROUP);
    let last_key = span.position + last_query / GROUP;
    let origin = first_key / SEGMENT;
    let segments = last_key / SEGMENT + 1u - origin;
    if block.z >= segments { return; }

    let item = thread / TEAM;
    let is_entry = item < ENTRIES;
    let query = min(first_query + max(item, ENTRIES) - ENTRIES, last_query);
    let row = span.first_row + query / GROUP;
    let head = select((row * a.kv_cache.kv_heads + kv_head) * GROUP + query % GROUP, row * a.kv_cache.kv_heads + kv_head, is_entry);
    load_heads(thread, a.sources[select(2u, item, is_entry)], row, head * HEAD_DIM);
#if DECODING
    if is_entry && (segments - 1u) % grid.z == block.z { store_entry(thread, page_start(span, kv_head, last_key), last_key % PAGE); }
    storageBarrier();
#end

    let lane = thread % PAGE;
    let quarter = thread / PAGE;
    var merged: array<vec3<f32>, QUERIES * OWNED>;
#for q QUERIES
#for i OWNED
    merged[$q * OWNED + $i] = vec3(0.0, LEAST, 0.0);
#end
#end
    for (var segment = block.z; segment < segments; segment += grid.z) {
#for q QUERIES
        var peak_$q = LEAST;
        var total_$q = 0.0;
#for w WORDS
        var sum_$q_$w = vec2<f32>();
#end
#end
        let end = min((origin + segment + 1u) * SEGMENT, last_key + 1u);
        for (var base = max((origin + segment) * SEGMENT, first_key / PAGE * PAGE); base < end; base += PAGE) {
            let page = page_start(span, kv_head, base);
#for o PIECES
            let key_$o = cache_vectors[page / 4u + min(4u * $o + quarter, VECTOR_WORDS / 4u - 1u) * PAGE + lane];
#end
#for k 16
#for w WORDS
            let value_$k_$w = cache[page + VALUES + (16u * quarter + $k) * VECTOR_WORDS + min((lane + $w * PAGE) >> BYTE_CACHE, VECTOR_WORDS - 1u)];
#end
#end
            let key_scale = bitcast<f32>(cache[page + SCALES + lane]) * a.scale;
            let value_scale = bitcast<f32>(cache[page + SCALES + PAGE + lane]);
            let key = base + lane;
#for q QUERIES
            {
                var sum = vec4<f32>();
#for o PIECES
                if 4u * $o + quarter < VECTOR_WORDS / 4u {
#if BYTE_CACHE
#for i 4
                    sum = fma(widen(key_$o[$i]), heads[(ENTRIES + $q) * QUADS + 4u * (4u * $o + quarter) + $i], sum);
#end
#else
                    let at = (ENTRIES + $q) * QUADS + 2u * (4u * $o + quarter);
                    sum = fma(vec4(unpack2x16float(key_$o.x), unpack2x16float(key_$o.y)), heads[at], sum);
                    sum = fma(vec4(unpack2x16float(key_$o.z), unpack2x16float(key_$o.w)), heads[at + 1u], sum);
#end
                }
#end
                partial[$q * THREADS + thread] = add_up(sum);
            }
#end
            workgroupBarrier();
            // Unseen slots hold whatever an earlier sequence left, so they are replaced and never merely multiplied.
            if quarter == 0u { value_scales[lane] = select(0.0, value_scale, key >= first_key && key <= last_key); }
            for (var q = quarter; q < QUERIES; q += 4u) {
                let at = q * THREADS + lane;
                var score = add_up(vec4(partial[at], partial[at + PAGE], partial[at + 2u * PAGE], partial[at + 3u * PAGE])) * key_scale;
#if SOFTCAPPED
                score = activate(5u, a.softcap, score);
#end
                let position = span.position + min(first_query + q, last_query) / GROUP;
                scores[q * PAGE + lane] = select(2.0 * LEAST, score * LOG2_E, key >= first_seen(position) && key <= position);
            }
            workgroupBarrier();
            if thread < 4u * QUERIES {
                var peak = LEAST;
                for (var i = 0u; i < 16u; i++) { peak = max(peak, scores[16u * thread + (i + thread) % 16u]); }
                // Whole peaks make each rescaling exact, so it cannot matter which products a compiler fuses.
                peaks[thread] = ceil(peak);
            }
            workgroupBarrier();
#for q QUERIES
            {
                let peak = max(peak_$q, max(max(peaks[4 * $q], peaks[4 * $q + 1]), max(peaks[4 * $q + 2], peaks[4 * $q + 3])));
                let keep = exp2(peak_$q - peak);
                peak_$q = peak;
                total_$q *= keep;
#for w WORDS
                sum_$q_$w *= keep;
#end
                if quarter == $qu % 4u { scores[$q * PAGE + lane] = exp2(scores[$q * PAGE + lane] - peak); }
            }
#end
            workgroupBarrier();
#for k 16
            {
#for w WORDS
#if BYTE_CACHE
                let x_$w = widen(value_$k_$w >> (16u * (lane % 2u))).xy * value_scales[16u * quarter + $k];
#else
                let x_$w = unpack2x16float(value_$k_$w) * value_scales[16u * quarter + $k];
#end
#end
#for q QUERIES
                let weight_$q = scores[$q * PAGE + 16u * quarter + $k];
                total_$q += weight_$q;
#for w WORDS
                sum_$q_$w = fma(x_$w, vec2(weight_$q), sum_$q_$w);
#end
#end
            }
#end
        }

#for q QUERIES
        if first_query + $q <= last_query {
#for w WORDS
            if lane + $w * PAGE < PADDED / 2u {
                partial[quarter * PADDED + 2u * (lane + $w * PAGE)] = sum_$q_$w.x;
                partial[quarter * PADDED + 2u * (lane + $w * PAGE) + 1u] = sum_$q_$w.y;
            }
#end
            if lane == 0u { partial[4u * PADDED + quarter] = total_$q; }
            workgroupBarrier();
            let total = add_up(vec4(partial[4u * PADDED], partial[4u * PADDED + 1u], partial[4u * PADDED + 2u], partial[4u * PADDED + 3u]));
            let at = partial_start(span.first_row, kv_head * GROUP + first_query + $q, segment);
#for i OWNED
            if thread + $i * THREADS < PADDED {
                let d = thread + $i * THREADS;
                let sum = add_up(vec4(partial[d], partial[PADDED + d], partial[2u * PADDED + d], partial[3u * PADDED + d]));
                merged[$q * OWNED + $i] = merge(merged[$q * OWNED + $i], vec3(sum, peak_$q, total));
                if grid.z > 1u { put(a.partials, at + d, sum); }
            }
#end
            if grid.z > 1u && thread < 2u { put(a.partials, at + PADDED + thread, select(peak_$q, total, thread == 1u)); }
            workgroupBarrier();
        }
#end
    }

    if grid.z > 1u { return; }
#for q QUERIES
#for i OWNED
    if first_query + $q <= last_query {
        finish(span.first_row + (first_query + $q) / GROUP, kv_head * GROUP + (first_query + $q) % GROUP, thread + $i * THREADS, merged[$q * OWNED + $i]);
    }
#end
#end
}
