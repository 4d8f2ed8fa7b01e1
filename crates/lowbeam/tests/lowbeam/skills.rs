//! Skills beside one another.

use crate::{all_tokens, fixture, load, warm};
use lowbeam::Model;

const PROMPT: [u32; 150] = [17; 150];

/// The base with each of two LoRA adapters, one of which also replaces the embedding, and then with none.
fn models(base: &Model) -> [Model; 3] {
    let skill = |name| base.skill(fixture("lora").join(name)).unwrap();
    [skill("llama-plain"), skill("llama-patterns"), base.clone()]
}

/// The tokens of an answer, and how many of the prompt's were in the prefix cache.
fn answer(model: &Model) -> (Vec<u32>, usize) {
    let mut answer = model.complete_ids(&PROMPT, &warm(40)).unwrap();
    answer.text().unwrap();
    (answer.tokens().to_vec(), answer.cached_tokens())
}

#[test]
fn skills_share_steps_but_no_cache_and_are_paged_in() {
    let cold = [0, 1, 2].map(|which| answer(&models(&load(Model::builder(), "llama"))[which]).0);
    assert!(cold[0] != cold[1] && cold[1] != cold[2] && cold[0] != cold[2]);
    for (builder, resident) in [(Model::builder(), 2), (Model::builder().skill_memory(1), 1)] {
        let base = load(builder, "llama");
        let models = models(&base);
        for cached in [0, PROMPT.len() - 1] {
            assert_eq!(models.each_ref().map(answer), cold.clone().map(|tokens| (tokens, cached)));
        }
        let together = [0, 1, 2, 1, 0].map(|which| (which, models[which].complete_ids(&PROMPT, &warm(40)).unwrap()));
        for (which, answer) in together {
            assert_eq!(all_tokens(answer), cold[which]);
        }
        let activity = base.activity();
        assert_eq!((activity.resident_skills, activity.skill_loads > 2), (resident, resident == 1));
    }
}
