//! Every spelling of the numbers that a schema allows: `1500`, `1500.0`, `1.5e3` and `15000E-1` are one number.
//!
//! This file reads the schema's bounds and deals with the sign. `magnitude` has the patterns for what follows the sign.

use std::cmp::Ordering;

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use serde_json::{Number, Value as Json, json};

use super::magnitude::{self, INTEGER_DECIMALS, Magnitude, MagnitudeBound};
use crate::{
    grammar::lark::{Lark, regex},
    schema::{Branch, Type},
};

/// The lower or the upper end of a range.
struct BoundKind {
    inclusive_keyword: &'static str,
    exclusive_keyword: &'static str,
    /// It is 1 if a greater bound is a tighter one, and otherwise -1.
    direction: f64,
}

const LOWER: BoundKind =
    BoundKind { inclusive_keyword: "minimum", exclusive_keyword: "exclusiveMinimum", direction: 1.0 };
const UPPER: BoundKind =
    BoundKind { inclusive_keyword: "maximum", exclusive_keyword: "exclusiveMaximum", direction: -1.0 };

impl BoundKind {
    /// The tightest such bound of a branch.
    fn tightest<'a>(&self, branch: &Branch<'a>) -> Option<Bound<'a>> {
        let mut bounds = Vec::new();
        for &schema in &branch.schemas {
            if let Some(number) = schema[self.inclusive_keyword].as_number() {
                // In draft 4, the exclusive keyword is a flag on the other.
                bounds.push(Bound { number, is_exclusive: schema[self.exclusive_keyword] == true });
            }
            if let Some(number) = schema[self.exclusive_keyword].as_number() {
                bounds.push(Bound { number, is_exclusive: true });
            }
        }
        let tightness = |bound: &Bound| (self.direction * bound.value(), bound.is_exclusive);
        bounds.into_iter().max_by(|a, b| tightness(a).partial_cmp(&tightness(b)).unwrap_or(Ordering::Equal))
    }

    fn keyword(&self, bound: Bound) -> &'static str {
        if bound.is_exclusive { self.exclusive_keyword } else { self.inclusive_keyword }
    }
}

#[derive(Clone, Copy)]
struct Bound<'a> {
    number: &'a Number,
    is_exclusive: bool,
}

impl Bound<'_> {
    fn value(self) -> f64 {
        self.number.as_f64().unwrap_or_default()
    }

    /// `None` if the bound is zero.
    fn absolute(self) -> Option<MagnitudeBound> {
        Some(MagnitudeBound { magnitude: Magnitude::new(self.number)?, is_exclusive: self.is_exclusive })
    }
}

/// The numbers that a branch allows.
pub(super) struct NumberRange<'a> {
    low: Option<Bound<'a>>,
    high: Option<Bound<'a>>,
    is_integer: bool,
    multiple_of: Option<&'a Number>,
}

impl<'a> NumberRange<'a> {
    pub fn new(branch: &Branch<'a>) -> Self {
        Self {
            low: LOWER.tightest(branch),
            high: UPPER.tightest(branch),
            is_integer: !branch.allows(Type::Number),
            multiple_of: branch.keyword("multipleOf").find_map(Json::as_number),
        }
    }

    /// Whether the value is within the bounds.
    pub fn contains(&self, value: f64) -> bool {
        let is_above = |bound: Bound| if bound.is_exclusive { value > bound.value() } else { value >= bound.value() };
        let is_below = |bound: Bound| if bound.is_exclusive { value < bound.value() } else { value <= bound.value() };
        self.low.is_none_or(is_above) && self.high.is_none_or(is_below)
    }

    /// The Lark expression for these numbers, unless there are none.
    pub fn expression(&self, lark: &mut Lark) -> Option<String> {
        if self.is_empty() {
            return None;
        }
        let spellings = self.spellings(lark);
        let Some(divisor) = self.multiple_of else { return Some(lark.terminal(&spellings)) };

        // Divisibility needs an automaton that Lark cannot write, and llguidance has one for the shortest spellings.
        let shortest = lark.delegate(self.to_schema(divisor));
        let other_spellings =
            lark.terminal(&And(vec![spellings, magnitude::short_multiples(&Magnitude::new(divisor)?)]));
        let zero_fraction = lark.regex(&format!(r"\.0{{1,{INTEGER_DECIMALS}}}"));
        let mut alternatives = vec![shortest.clone(), other_spellings];
        // A point can be added only where llguidance writes none.
        if self.is_integer && !lark.is_canonical {
            alternatives.push(format!("{shortest} {zero_fraction}"));
        }
        Some(lark.rule(&alternatives))
    }

    /// Whether no number of the right type lies between the bounds. If any does, one nearest to their middle does.
    fn is_empty(&self) -> bool {
        let Some((low, high)) = self.low.zip(self.high) else { return false };
        let middle = low.value() / 2.0 + high.value() / 2.0;
        if self.is_integer {
            !self.contains(middle.floor()) && !self.contains(middle.ceil())
        } else {
            !self.contains(middle)
        }
    }

    /// The range as a schema for llguidance's own compiler.
    fn to_schema(&self, divisor: &Number) -> Json {
        let mut schema = json!({ "type": if self.is_integer { "integer" } else { "number" }, "multipleOf": divisor });
        for (kind, bound) in [(LOWER, self.low), (UPPER, self.high)] {
            if let Some(bound) = bound {
                schema[kind.keyword(bound)] = bound.number.clone().into();
            }
        }
        schema["x-guidance"] = json!({ "whitespace_flexible": false });
        schema
    }

    /// The spellings of all numbers within the bounds, whether or not they are multiples.
    fn spellings(&self, lark: &Lark) -> RegexAst {
        let mut terms = Vec::new();
        if self.contains(0.0) {
            terms.push(regex(format!(r"-?0(\.0{{1,{INTEGER_DECIMALS}}})?([eE][+-]?[0-9]{{1,3}})?")));
        }
        if self.high.is_none_or(|high| high.value() > 0.0) {
            terms.push(self.signed_spellings("", self.low.filter(|low| low.value() > 0.0), self.high));
        }
        if self.low.is_none_or(|low| low.value() < 0.0) {
            terms.push(self.signed_spellings("-", self.high.filter(|high| high.value() < 0.0), self.low));
        }
        if !lark.is_canonical {
            return Or(terms);
        }
        let canonical = if self.is_integer { "0|-?[1-9][0-9]*" } else { r"-?[0-9]+(\.[0-9]+)?" };
        And(vec![Or(terms), regex(canonical)])
    }

    /// The spellings of the numbers on one side of zero, between the bound that is `nearer` to it and the `farther`.
    fn signed_spellings(&self, sign: &str, nearer: Option<Bound>, farther: Option<Bound>) -> RegexAst {
        let mut unsigned = magnitude::between(nearer.and_then(Bound::absolute), farther.and_then(Bound::absolute));
        if self.is_integer {
            unsigned = And(vec![unsigned, magnitude::integers()]);
        }
        Concat(vec![RegexAst::Literal(sign.into()), unsigned])
    }
}

/// The spellings of one number.
pub(super) fn constant(number: &Number, lark: &Lark) -> RegexAst {
    let bound = Some(Bound { number, is_exclusive: false });
    let is_integer = lark.is_canonical && !number.is_f64();
    NumberRange { low: bound, high: bound, is_integer, multiple_of: None }.spellings(lark)
}
