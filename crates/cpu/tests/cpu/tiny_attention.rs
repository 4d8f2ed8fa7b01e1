//! A plan of two attention layers and no weights, and a sequence to run through it.

use lowbeam_plan::{Attention, Backend, Builder, Capacity, Executor, PAGE_TOKENS, Plan, Result, Rope, Step};

/// The rows of each step: two chunks of a prompt, and then decoding in the third page, which uses split-K.
const STEP_ROWS: [usize; 5] = [70, 65, 1, 1, 1];

const BLOCK_TABLE: [u32; 3] = [2, 0, 1];

const CAPACITY: Capacity =
    Capacity { rows: 70, outputs: 70, context: 3 * PAGE_TOKENS, pages: 3, window_pages: 3, slots: 0 };

/// GQA with two KV heads.
pub fn attention(head_dim: usize, value_dim: usize) -> Attention {
    let scale = (head_dim as f32).powf(-0.5);
    Attention {
        heads: 6,
        kv_heads: 2,
        head_dim,
        value_dim,
        scale,
        window: None,
        softcap: None,
        values_are_keys: false,
        bidirectional: false,
        sees_whole_images: false,
    }
}

/// The sum of two layers, whose parts of a page lie side by side. One has RoPE and a gate. The host gives all inputs.
pub fn plan(attention: Attention) -> Result<Plan> {
    let Attention { heads, kv_heads, head_dim, value_dim, .. } = attention;
    let mut builder = Builder::default();
    let mut layer = |name: &str, has_rope_and_gate: bool| {
        let mut q = builder.input(&format!("{name} q"), heads * head_dim)?;
        let mut k = builder.input(&format!("{name} k"), kv_heads * head_dim)?;
        let v = builder.input(&format!("{name} v"), kv_heads * value_dim)?;
        if !has_rope_and_gate {
            return builder.attention(q, k, v, attention);
        }
        let gate = builder.input(&format!("{name} gate"), heads * value_dim)?;
        let rope = Rope {
            head_dim,
            frequencies: [1.0, 0.01].into_iter().collect(),
            magnitude: 1.0,
            temperature: None,
            axes: None,
        };
        q = builder.rope(q, rope.clone())?;
        k = builder.rope(k, rope)?;
        let mixed = builder.attention(q, k, v, attention)?;
        builder.mul(mixed, gate)
    };
    let first = layer("first", false)?;
    let second = layer("second", true)?;
    let sum = builder.add(first, second)?;
    let logits = builder.gather(sum)?;
    builder.finish(logits)
}

pub fn compile(backend: &dyn Backend, plan: &Plan) -> Box<dyn Executor> {
    backend.compile(plan, CAPACITY).unwrap()
}

/// Runs one fixed sequence from its start, and returns the results of all its rows.
pub fn run_sequence(executor: &mut dyn Executor, plan: &Plan) -> Vec<f32> {
    let mut seed = 1u32;
    let mut random = || {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (seed >> 8) as f32 / (1 << 22) as f32 - 2.0
    };
    let mut results = Vec::new();
    let mut position = 0;
    for rows in STEP_ROWS {
        for (_, input) in plan.named_inputs() {
            let numbers: Vec<f32> = (0..rows * plan.shape(input).width).map(|_| random()).collect();
            executor.write(input, &numbers).unwrap();
        }
        let mut step = Step::default();
        step.push(&vec![0; rows], position, [&BLOCK_TABLE, &BLOCK_TABLE], 0, rows);
        let ticket = executor.submit(&step).unwrap();
        results.extend_from_slice(executor.wait(ticket).unwrap());
        position += rows;
    }
    results
}
