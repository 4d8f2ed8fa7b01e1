//! Adapting the variables by which clients control reasoning to those that a template reads.

use serde_json::{Map, Value as Json};

use super::{ChatTemplate, RenderOptions, capabilities::probe_messages};

/// The template variable that says whether to reason.
const ENABLE_THINKING: &str = "enable_thinking";
/// The template variable that says how long to reason.
const REASONING_EFFORT: &str = "reasoning_effort";
/// The efforts that clients ask for, the lowest first.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

impl ChatTemplate {
    pub(super) fn adapt_variables(&self, variables: &mut Map<String, Json>) {
        let known_efforts = self.syntax().map_or(&[][..], |syntax| syntax.efforts);
        // A family that knows only efforts always reasons, so the most that can be done is to ask for the least.
        if !known_efforts.is_empty() && variables.get(ENABLE_THINKING).is_some_and(|flag| flag == false) {
            variables.entry(REASONING_EFFORT).or_insert(EFFORTS[0].into());
        }
        self.adapt_reasoning_effort(variables, known_efforts);
        for &(usual_name, own_name) in self.syntax().into_iter().flat_map(|syntax| syntax.variable_names) {
            if let Some(value) = variables.get(usual_name).cloned() {
                variables.entry(own_name).or_insert(value);
            }
        }
    }

    /// Some templates raise an error at a `reasoning_effort` that they do not know, and others pass it on to a model
    /// that does not. This replaces it by the nearest one that is known, or else removes it.
    fn adapt_reasoning_effort(&self, variables: &mut Map<String, Json>, known_efforts: &[&str]) {
        let Some(requested) = variables.shift_remove(REASONING_EFFORT) else { return };
        let is_known = |effort: &Json| known_efforts.is_empty() || known_efforts.iter().any(|known| effort == known);
        for effort in efforts_to_try(requested).into_iter().filter(is_known) {
            let mut with_effort = variables.clone();
            with_effort.insert(REASONING_EFFORT.into(), effort.clone());
            let options = RenderOptions { variables: with_effort, ..Default::default() };
            if !self.probe(&probe_messages(&["user"]), options).is_empty() {
                variables.insert(REASONING_EFFORT.into(), effort);
                return;
            }
        }
    }
}

/// The requested effort, and then the others by their distance from it.
fn efforts_to_try(requested: Json) -> Vec<Json> {
    let Some(level) = EFFORTS.iter().position(|effort| requested == *effort) else { return vec![requested] };
    // This leaves out "none": an effort that is too low for the template must not turn reasoning off.
    let mut other_levels: Vec<usize> = (1..EFFORTS.len()).filter(|&other| other != level).collect();
    other_levels.sort_by_key(|other| other.abs_diff(level));
    let mut efforts = vec![requested];
    efforts.extend(other_levels.into_iter().map(|other| Json::from(EFFORTS[other])));
    efforts
}
