//! The config of compressed-tensors: groups of settings, each with the modules that it targets.

use super::{
    config::Section,
    parts::{WHOLE_MATRIX, WHOLE_ROW},
};
use crate::{Fault, ensure};
use fancy_regex::{Regex, RegexBuilder};
use lowbeam_codec::printable;
use std::collections::{BTreeMap, BTreeSet};

const FORMATS: &[&str] = &[
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
];
/// The most different blocks, and the most patterns that must be compiled to tell widths apart.
const MAX_BLOCKS: usize = 64;
const MAX_PATTERNS: usize = 256;
/// These bound the memory of a pattern, and its steps for one name.
const MAX_PATTERN_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 10_000;

/// The bits of each module's integers, which no shape shows. A name counts before a pattern, and that before a class.
#[derive(Default)]
pub(super) struct Widths {
    by_name: BTreeMap<String, usize>,
    by_pattern: Vec<(Regex, usize)>,
    of_all_others: Option<usize>,
}

/// Returns the blocks of weights that may share a scale, and the integers' widths.
pub(super) fn read(config: Section) -> Result<(Vec<[usize; 2]>, Widths), Fault> {
    config.expect_one_of("format", FORMATS)?;
    // Transforms are rotations, which may have to be applied to the activations.
    config.refuse(&["transform_config", "moe_sparsity_config"])?;
    // Weights that were pruned and then stored whole need nothing.
    let sparsity = config.get("sparsity_config");
    ensure!(!sparsity.is_set() || sparsity.0["format"] == "dense", config.unsupported("sparsity_config"));

    let mut blocks = BTreeSet::new();
    let mut integer_groups = Vec::new();
    for (_, group) in config.get("config_groups").children() {
        group.expect_one_of("format", FORMATS)?;
        let weights = group.get("weights");
        if !weights.is_set() {
            continue;
        }
        weights.expect_one_of("type", &["int", "float"])?;
        let bits = weights.size("num_bits")?.unwrap_or(8);
        if weights.text("type")?.as_deref() == Some("float") {
            ensure!(matches!(bits, 4 | 8), weights.unsupported("num_bits"));
        } else {
            ensure!(bits <= 8, weights.unsupported("num_bits"));
            integer_groups.push((group, bits));
        }
        blocks.insert(block_of(weights)?);
    }
    ensure!(blocks.len() <= MAX_BLOCKS, "the config has over {MAX_BLOCKS} different group sizes, which is the limit");
    Ok((blocks.into_iter().collect(), Widths::read(&integer_groups)?))
}

fn block_of(weights: Section) -> Result<[usize; 2], Fault> {
    let group_size = weights.group_size("group_size")?;
    match weights.text("strategy")?.as_deref() {
        None => Ok(group_size.map_or(WHOLE_MATRIX, |size| [1, size])),
        Some("tensor") => Ok(WHOLE_MATRIX),
        Some("channel") => Ok(WHOLE_ROW),
        Some("group" | "tensor_group") => Ok([1, weights.required("group_size", group_size)?]),
        Some("block") => weights.required("block_structure", weights.block("block_structure")?),
        Some(_) => Err(weights.unsupported("strategy")),
    }
}

impl Widths {
    fn read(groups: &[(Section, usize)]) -> Result<Self, Fault> {
        let mut widths = Self::default();
        if groups.iter().all(|(_, bits)| *bits == groups[0].1) {
            widths.of_all_others = groups.first().map(|(_, bits)| *bits);
            return Ok(widths);
        }
        for &(group, bits) in groups {
            for target in group.0["targets"].as_array().into_iter().flatten() {
                let target = target.as_str().ok_or_else(|| group.unsupported("targets"))?;
                if let Some(pattern) = target.strip_prefix("re:") {
                    let has_room = widths.by_pattern.len() < MAX_PATTERNS;
                    ensure!(has_room, "the config's targets have over {MAX_PATTERNS} patterns, which is the limit");
                    widths.by_pattern.push((compile(pattern)?, bits));
                } else if target == "Linear" {
                    widths.of_all_others = Some(bits);
                } else {
                    widths.by_name.insert(target.into(), bits);
                }
            }
        }
        Ok(widths)
    }

    /// A wrong width gives a matrix the wrong number of columns, so the model would refuse it.
    pub fn of(&self, module: &str) -> Option<usize> {
        let by_pattern = || self.by_pattern.iter().find(|(pattern, _)| pattern.is_match(module).unwrap_or(false));
        self.by_name.get(module).or_else(|| by_pattern().map(|(_, bits)| bits)).copied().or(self.of_all_others)
    }
}

/// As in Python's `re.match`, a pattern matches from the start of a name.
fn compile(pattern: &str) -> Result<Regex, Fault> {
    let mut builder = RegexBuilder::new(&format!("^(?:{pattern})"));
    let built = builder.delegate_size_limit(MAX_PATTERN_BYTES).backtrack_limit(MAX_BACKTRACKS).build();
    built.map_err(|_| Fault(format!("the target \"{}\" is invalid or too large; correct it", printable(pattern))))
}
