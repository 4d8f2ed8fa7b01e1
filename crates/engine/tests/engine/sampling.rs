//! The sampler's distributions, filters, penalties and seeds.

use lowbeam_engine::{Sampler, Sampling};
use std::collections::BTreeSet;

const LOGITS: [f32; 8] = [2.0, -1.0, 1.5, 0.3, 1.5, -0.2, 2.4, 0.9];

fn with_temperature(temperature: f32) -> Sampling {
    Sampling { temperature, ..Sampling::default() }
}

/// The first token of an answer, for each of `count` seeds.
fn draws(logits: &[f32], sampling: Sampling, prompt: &[u32], count: u64) -> Vec<u32> {
    let mut sampler = Sampler::default();
    (0..count).map(|seed| sampler.pick(logits, &Sampling { seed, ..sampling }, prompt, &[])).collect()
}

/// The probabilities are those of transformers 5.27.1's logits processors.
#[test]
fn distributions_match_transformers() {
    let everything = Sampling { repetition_penalty: 1.8, top_k: 7, top_p: 0.95, min_p: 0.2, ..with_temperature(1.3) };
    let cases = [
        (with_temperature(0.7), [0.244, 0.003, 0.119, 0.021, 0.119, 0.011, 0.432, 0.051]),
        (Sampling { top_k: 3, ..with_temperature(1.0) }, [0.27, 0.0, 0.164, 0.0, 0.164, 0.0, 0.403, 0.0]),
        (Sampling { top_p: 0.8, ..with_temperature(2.0) }, [0.23, 0.0, 0.179, 0.0, 0.179, 0.0, 0.28, 0.132]),
        (Sampling { top_k: 5, top_p: 0.58, ..with_temperature(1.0) }, [0.401, 0.0, 0.0, 0.0, 0.0, 0.0, 0.599, 0.0]),
        (Sampling { min_p: 0.1, ..with_temperature(0.5) }, [0.252, 0.0, 0.093, 0.0, 0.093, 0.0, 0.562, 0.0]),
        (everything, [0.275, 0.0, 0.187, 0.067, 0.187, 0.0, 0.165, 0.118]),
    ];
    for (sampling, probabilities) in cases {
        let draws = draws(&LOGITS, sampling, &[6, 1, 6, 3], 40_000);
        for (token, probability) in (0..).zip(probabilities) {
            let share = draws.iter().filter(|&&drawn| drawn == token).count() as f32 / draws.len() as f32;
            assert!((share - probability).abs() < 0.01, "{sampling:?}: {token}");
            assert_eq!(share == 0.0, probability == 0.0, "{sampling:?}: {token}");
        }
    }
}

#[test]
fn filters_on_a_wide_row_keep_what_a_sort_keeps() {
    let mut best_first: Vec<u32> = (0..3001).collect();
    fastrand::Rng::with_seed(5).shuffle(&mut best_first);
    let mut logits = vec![0.0; best_first.len()];
    for (rank, &id) in best_first.iter().enumerate() {
        logits[id as usize] = rank as f32 * -0.05;
    }
    // The best n have the mass 1 − e^(−0.05 n): 0.5 takes 14, and half of the best 30's mass takes 10.
    let cases = [
        (Sampling { top_k: 20, ..with_temperature(1.0) }, 20),
        (Sampling { top_p: 0.5, ..with_temperature(1.0) }, 14),
        (Sampling { top_k: 30, top_p: 0.5, ..with_temperature(1.0) }, 10),
        (Sampling { min_p: 0.5, ..with_temperature(2.0) }, 28),
        (Sampling { top_p: 0.0, ..with_temperature(1.0) }, 1),
        (Sampling { min_p: 1.0, ..with_temperature(1.0) }, 1),
        (with_temperature(1e-30), 1),
    ];
    for (sampling, kept) in cases {
        let drawn: BTreeSet<u32> = draws(&logits, sampling, &[], 600).into_iter().collect();
        assert_eq!(drawn, best_first[..kept].iter().copied().collect(), "{sampling:?}");
    }
}

#[test]
fn presence_and_frequency_count_the_answer_alone() {
    let mut sampler = Sampler::default();
    let mut sample = |presence_penalty, frequency_penalty, prompt: &[u32], answer: &[u32]| {
        sampler.pick(&LOGITS, &Sampling { presence_penalty, frequency_penalty, ..Sampling::default() }, prompt, answer)
    };
    // Token 6 leads token 0 by 0.4.
    assert_eq!(sample(0.5, 0.5, &[6, 6], &[]), 6);
    assert_eq!(sample(0.5, 0.0, &[], &[6]), 0);
    assert_eq!(sample(0.3, 0.0, &[], &[6, 6]), 6);
    assert_eq!(sample(0.0, 0.3, &[6], &[6]), 6);
    assert_eq!(sample(0.0, 0.3, &[], &[6, 6]), 0);
}

#[test]
fn a_seed_draws_anew_for_each_token_and_repeats() {
    let answer_for = |seed| {
        let sampling = Sampling { seed, ..with_temperature(1.0) };
        let mut answer = Vec::new();
        for _ in 0..20 {
            answer.push(Sampler::default().pick(&[0.0; 1000], &sampling, &[], &answer));
        }
        answer
    };
    assert_eq!(answer_for(1), answer_for(1));
    let distinct: BTreeSet<u32> = answer_for(1).into_iter().chain(answer_for(2)).collect();
    assert!(distinct.len() > 35);
}

#[test]
fn extreme_logits_and_settings_still_give_the_best_token() {
    let logits = [f32::MIN, f32::MAX, 0.0];
    let overflowing_penalty = Sampling { repetition_penalty: 0.01, top_k: 2, ..with_temperature(1.0) };
    for sampling in [with_temperature(1.0), with_temperature(1e-44), overflowing_penalty] {
        assert_eq!(draws(&logits, sampling, &[0, 1, 99], 10), [1; 10]);
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    for bad in [with_temperature(-1.0), with_temperature(f32::NAN), Sampling { top_p: 1.5, ..with_temperature(1.0) }] {
        assert!(bad.check().is_err());
    }
}
