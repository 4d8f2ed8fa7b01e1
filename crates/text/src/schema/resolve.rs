//! Multiplying out a schema's references and combinators (`allOf`, `anyOf`, `oneOf`, `if`) into a list of branches
//! that have none: its disjunctive normal form.

use std::collections::BTreeSet;

use lowbeam_error::ensure;
use percent_encoding::percent_decode_str;
use serde_json::Value as Json;

use super::branch::Branch;
use crate::Result;

/// How deep references and combinators may nest without passing into a property or an item.
const MAX_NESTING: usize = 64;
const MAX_BRANCHES: usize = 4096;
/// The most subschemas that one resolver looks at, over all its calls.
const MAX_VISITS: usize = 500_000;

/// Keywords of validation that no grammar here follows.
const UNENFORCEABLE_KEYWORDS: [&str; 10] = [
    "not",
    "contains",
    "uniqueItems",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// Resolves the subschemas of one document.
pub(crate) struct Resolver<'a> {
    /// The document, which references point into.
    root: &'a Json,
    visits: usize,
    /// The keywords met so far that the branches do not express, so that they admit too much.
    pub unenforced: BTreeSet<&'static str>,
}

impl<'a> Resolver<'a> {
    pub fn new(root: &'a Json) -> Self {
        Self { root, visits: 0, unenforced: BTreeSet::new() }
    }

    /// Any value that satisfies all of `schemas` satisfies one of these branches.
    pub fn branches(&mut self, schemas: &[&'a Json]) -> Result<Vec<Branch<'a>>> {
        self.expand_all(schemas.iter().copied(), 0)
    }

    fn expand_all(&mut self, schemas: impl IntoIterator<Item = &'a Json>, depth: usize) -> Result<Vec<Branch<'a>>> {
        let mut branches = vec![Branch::default()];
        for schema in schemas {
            let expanded = self.expand(schema, depth)?;
            branches = self.intersect(&branches, &expanded)?;
        }
        Ok(branches)
    }

    fn expand(&mut self, schema: &'a Json, depth: usize) -> Result<Vec<Branch<'a>>> {
        ensure!(
            depth < MAX_NESTING,
            "the schema's references and combinators nest over {MAX_NESTING} levels deep, or go in a circle"
        );
        self.count_visits(1)?;
        if schema == false {
            return Ok(Vec::new());
        }
        let is_active = |keyword: &&str| schema.get(keyword).is_some_and(|value| value != false);
        self.unenforced.extend(UNENFORCEABLE_KEYWORDS.into_iter().filter(is_active));

        let conjuncts = self.conjuncts(schema);
        let expanded = self.expand_all(conjuncts, depth + 1)?;
        let mut branches = self.intersect(&[Branch { schemas: vec![schema] }], &expanded)?;

        for keyword in ["anyOf", "oneOf"] {
            let Some(options) = schema[keyword].as_array() else { continue };
            // A grammar cannot tell that no second option holds.
            if keyword == "oneOf" {
                self.unenforced.insert(keyword);
            }
            let mut alternatives = Vec::new();
            for option in options {
                alternatives.extend(self.expand(option, depth + 1)?);
            }
            branches = self.intersect(&branches, &alternatives)?;
        }
        if let Some(condition) = schema.get("if") {
            // Nor can it tell that the condition fails where `else` is taken.
            self.unenforced.insert("if");
            let mut alternatives = self.expand_all([condition].into_iter().chain(schema.get("then")), depth + 1)?;
            alternatives.extend(self.expand_all(schema.get("else"), depth + 1)?);
            branches = self.intersect(&branches, &alternatives)?;
        }
        Ok(branches)
    }

    /// The subschemas that must hold together with this one: those of its `allOf`, and the target of its `$ref`.
    fn conjuncts(&mut self, schema: &'a Json) -> Vec<&'a Json> {
        let mut conjuncts = Vec::new();
        if let Some(all_of) = schema["allOf"].as_array() {
            conjuncts.extend(all_of);
        }
        if let Some(reference) = schema["$ref"].as_str() {
            if let Some(target) = self.follow(reference) {
                conjuncts.push(target);
            } else {
                self.unenforced.insert("$ref");
            }
        }
        conjuncts
    }

    /// Only a JSON pointer into the same document is followed.
    fn follow(&self, reference: &str) -> Option<&'a Json> {
        let pointer = percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?;
        self.root.pointer(&pointer)
    }

    /// The branches for values that satisfy one on the left and one on the right, which is every pair of them.
    fn intersect(&mut self, left: &[Branch<'a>], right: &[Branch<'a>]) -> Result<Vec<Branch<'a>>> {
        ensure!(
            left.len() * right.len() <= MAX_BRANCHES,
            "the schema's combinators multiply to over {MAX_BRANCHES} alternatives; simplify it"
        );
        let mut branches = Vec::new();
        for first in left {
            for second in right {
                self.count_visits(first.schemas.len() + second.schemas.len())?;
                branches.push(Branch { schemas: [&first.schemas[..], &second.schemas].concat() });
            }
        }
        Ok(branches)
    }

    fn count_visits(&mut self, count: usize) -> Result<()> {
        self.visits += count;
        ensure!(self.visits <= MAX_VISITS, "the schema expands to over {MAX_VISITS} subschemas; simplify it");
        Ok(())
    }
}
