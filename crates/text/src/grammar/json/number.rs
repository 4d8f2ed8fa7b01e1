//! Every spelling of the numbers that a schema allows: `1500`, `1500.0`, `1.5e3` and `15000E-1` are one number.
//!
//! A positive number is `0.DIGITS × 10^order`, with a first digit that is not 0. Two numbers compare by their orders,
//! and then by their digits. A spelling's order is the position of its point plus its exponent, so for a bounded range
//! of positions, both comparisons are regular.

use std::{cmp::Ordering, ops::RangeInclusive};

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use serde_json::{Number, Value as Json, json};

use super::digits;
use crate::{
    grammar::lark::{Lark, NOTHING, regex},
    schema::Branch,
};

/// The orders of finite doubles, but for the part of the highest that overflows.
const ORDERS: RangeInclusive<i32> = -323..=308;
/// Where the point may stand in a number that has an exponent, from `0.000001e3` to `123456789e3`.
const POSITIONS: RangeInclusive<i32> = -5..=9;
/// The most digits after the point of an integer.
const INTEGER_DECIMALS: i32 = 17;
/// What follows a number's digits.
const END: &str = "([eE].*)?";

/// The absolute value of a number that is not zero.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Magnitude {
    order: i32,
    /// With no zero at either end.
    digits: String,
}

impl Magnitude {
    fn of(number: &Number) -> Option<Self> {
        let scientific = match number.as_i128() {
            Some(integer) => format!("{:e}", integer.abs()),
            None => format!("{:e}", number.as_f64()?.abs()),
        };
        let (mantissa, exponent) = scientific.split_once('e')?;
        let digits = mantissa.replace('.', "").trim_end_matches('0').to_owned();
        (!digits.is_empty()).then_some(Self { order: exponent.parse::<i32>().ok()? + 1, digits })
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
}

/// The numbers that a branch allows.
pub(super) struct Range<'a> {
    low: Option<Bound<'a>>,
    high: Option<Bound<'a>>,
    is_integer: bool,
    multiple_of: Option<&'a Number>,
}

impl<'a> Range<'a> {
    pub fn of(branch: &Branch<'a>, is_integer: bool) -> Self {
        // `sign` is 1 where a greater bound is a tighter one.
        let tightest = |inclusive: &str, exclusive: &str, sign: f64| {
            let bounds = branch.0.iter().flat_map(|&schema| {
                // In draft 4, the exclusive keyword is a flag on the other.
                let flagged = schema[exclusive] == true;
                let bound = |value: &'a Json, is_exclusive| Some(Bound { number: value.as_number()?, is_exclusive });
                [bound(&schema[inclusive], flagged), bound(&schema[exclusive], true)]
            });
            bounds.flatten().max_by(|a, b| {
                let by_value = (sign * a.value()).partial_cmp(&(sign * b.value())).unwrap_or(Ordering::Equal);
                by_value.then(a.is_exclusive.cmp(&b.is_exclusive))
            })
        };
        Self {
            low: tightest("minimum", "exclusiveMinimum", 1.0),
            high: tightest("maximum", "exclusiveMaximum", -1.0),
            is_integer,
            multiple_of: branch.keyword("multipleOf").find_map(Json::as_number),
        }
    }

    pub fn contains(&self, value: f64) -> bool {
        let is_above = |bound: Bound| value > bound.value() || !bound.is_exclusive && value == bound.value();
        let is_below = |bound: Bound| value < bound.value() || !bound.is_exclusive && value == bound.value();
        self.low.is_none_or(is_above) && self.high.is_none_or(is_below)
    }

    /// A Lark expression, unless no number is in the range.
    pub fn grammar(&self, lark: &mut Lark) -> Option<String> {
        if let (Some(low), Some(high)) = (self.low, self.high) {
            let middle = low.value() / 2.0 + high.value() / 2.0;
            let candidates = if self.is_integer { [middle.floor(), middle.ceil()] } else { [middle; 2] };
            candidates.into_iter().find(|&value| self.contains(value))?;
        }
        let spellings = self.spellings(lark);
        let Some(divisor) = self.multiple_of else { return Some(lark.terminal(&spellings)) };

        // Divisibility needs an automaton that Lark cannot write, and llguidance has one for the shortest spellings.
        let mut schema = json!({ "type": if self.is_integer { "integer" } else { "number" }, "multipleOf": divisor });
        for (bound, names) in
            [(self.low, ["minimum", "exclusiveMinimum"]), (self.high, ["maximum", "exclusiveMaximum"])]
        {
            if let Some(bound) = bound {
                schema[names[usize::from(bound.is_exclusive)]] = bound.number.clone().into();
            }
        }
        schema["x-guidance"] = json!({ "whitespace_flexible": false });
        let shortest = lark.delegate(schema);
        let others = lark.terminal(&And(vec![spellings, short_multiples(&Magnitude::of(divisor)?)]));
        let padding = lark.regex(&format!(r"\.0{{1,{INTEGER_DECIMALS}}}"));
        let mut alternatives = vec![shortest.clone(), others];
        // Only where llguidance writes no point can one be added.
        if self.is_integer && !lark.is_plain {
            alternatives.push(format!("{shortest} {padding}"));
        }
        Some(lark.rule(&alternatives))
    }

    fn spellings(&self, lark: &Lark) -> RegexAst {
        let mut terms = Vec::new();
        if self.contains(0.0) {
            terms.push(regex(format!(r"-?0(\.0{{1,{INTEGER_DECIMALS}}})?([eE][+-]?[0-9]{{1,3}})?")));
        }
        for (prefix, sign, near, far) in [("", 1.0, self.low, self.high), ("-", -1.0, self.high, self.low)] {
            if far.is_some_and(|bound| sign * bound.value() <= 0.0) {
                continue;
            }
            let mut spellings = magnitudes(near.filter(|bound| sign * bound.value() > 0.0), far);
            if self.is_integer {
                spellings = And(vec![spellings, integers()]);
            }
            terms.push(Concat(vec![RegexAst::Literal(prefix.into()), spellings]));
        }
        let plain = if self.is_integer { "0|-?[1-9][0-9]*" } else { r"-?[0-9]+(\.[0-9]+)?" };
        if lark.is_plain { And(vec![Or(terms), regex(plain)]) } else { Or(terms) }
    }
}

/// The spellings of one number.
pub(super) fn constant(number: &Number, lark: &Lark) -> RegexAst {
    let bound = Some(Bound { number, is_exclusive: false });
    Range { low: bound, high: bound, is_integer: lark.is_plain && !number.is_f64(), multiple_of: None }.spellings(lark)
}

/// The positive numbers between the absolute values of two bounds.
fn magnitudes(least: Option<Bound>, most: Option<Bound>) -> RegexAst {
    let measure = |bound: Bound| Some((Magnitude::of(bound.number)?, bound.is_exclusive));
    let least = least.and_then(measure);
    let most = most.and_then(measure);
    // Any digits will do in the orders between those of the bounds.
    let first = least.as_ref().map_or(*ORDERS.start(), |(bound, _)| bound.order + 1);
    let last = most.as_ref().map_or(*ORDERS.end(), |(bound, _)| bound.order - 1);
    let mut terms = Vec::from_iter((first <= last).then(|| orders(first, last)));
    let bounds = [(least, Ordering::Greater), (most, Ordering::Less)];
    let mut edges: Vec<i32> = bounds.iter().flat_map(|(bound, _)| bound).map(|(bound, _)| bound.order).collect();
    edges.dedup();
    for order in edges {
        let mut conditions = vec![orders(order, order)];
        for (bound, side) in &bounds {
            if let Some((bound, is_exclusive)) = bound.as_ref().filter(|(bound, _)| bound.order == order) {
                conditions.push(digits_beyond(&bound.digits, *side, *is_exclusive));
            }
        }
        terms.push(And(conditions));
    }
    Or(terms)
}

/// The positive numbers whose order is from `first` to `last`.
fn orders(first: i32, last: i32) -> RegexAst {
    let mut terms = vec![mantissas(first, last)];
    for position in POSITIONS {
        terms.push(format!("({}){}", mantissas(position, position), exponents(first - position, last - position)));
    }
    regex(terms.join("|"))
}

/// Those of them that have no exponent.
fn mantissas(first: i32, last: i32) -> String {
    let mut terms = Vec::new();
    if last >= 1 {
        terms.push(format!(r"[1-9][0-9]{{{},{}}}(\.[0-9]+)?", first.max(1) - 1, last - 1));
    }
    if first <= 0 {
        terms.push(format!(r"0\.0{{{},{}}}[1-9][0-9]*", (-last).max(0), -first));
    }
    terms.join("|")
}

/// The exponents from `low` to `high`, with their letter. They have up to three digits.
fn exponents(low: i32, high: i32) -> String {
    let mut terms = Vec::new();
    for (sign, least, most) in [(r"\+?", low.max(0), high), ("-", (-high).max(0), -low)] {
        for width in 1..=3 {
            let most = most.min(10_i32.pow(width) - 1);
            if least <= most {
                terms.push(format!("{sign}{}", digits::range(least as u32, most as u32, width, 10)));
            }
        }
    }
    format!("[eE]({})", terms.join("|"))
}

/// The spellings whose digits lie on one `side` of a bound's, wherever their point is.
fn digits_beyond(bound: &str, side: Ordering, is_exclusive: bool) -> RegexAst {
    let any_rest = format!("[0-9.]*{END}");
    // This is built from the last digit back. At first it is what may follow once all of the bound's have matched.
    let mut rest = match (side, is_exclusive) {
        (Ordering::Less, true) => NOTHING.into(),
        (Ordering::Less, false) => format!("[0.]*{END}"),
        (_, true) => format!("[0.]*[1-9]{any_rest}"),
        (_, false) => any_rest.clone(),
    };
    for (at, digit) in bound.bytes().map(|byte| byte - b'0').enumerate().rev() {
        let mut terms = vec![format!(r"{digit}\.?({rest})")];
        let lowest = u8::from(at == 0);
        if side == Ordering::Greater && digit < 9 {
            terms.push(format!("[{}-9]{any_rest}", digit + 1));
        }
        if side == Ordering::Less && digit > lowest {
            terms.push(format!("[{lowest}-{}]{any_rest}", digit - 1));
        }
        if side == Ordering::Less && at > 0 {
            terms.push(END.into());
        }
        rest = terms.join("|");
    }
    regex(format!(r"(0\.0*)?({rest})"))
}

/// The spellings whose exponent leaves no digit but 0 after the point.
fn integers() -> RegexAst {
    let zeros = format!(r"(\.0{{1,{INTEGER_DECIMALS}}})?");
    let mut terms = vec![format!("[0-9]+{zeros}({})?", exponents(0, 999))];
    for decimals in 1..=INTEGER_DECIMALS {
        let padding = INTEGER_DECIMALS - decimals;
        terms.push(format!(r"[0-9]+\.[0-9]{{{decimals}}}0{{0,{padding}}}{}", exponents(decimals, 999)));
    }
    for shift in 1..*POSITIONS.end() {
        terms.push(format!("[0-9]+0{{{shift}}}{zeros}{}", exponents(-shift, -shift)));
    }
    regex(terms.join("|"))
}

/// Every spelling of zero, and of the multiples of `divisor` that have at most three significant digits.
fn short_multiples(divisor: &Magnitude) -> RegexAst {
    let modulus: u128 = divisor.digits.parse().unwrap_or(u128::MAX);
    let divisor_shift = divisor.order - divisor.digits.len() as i32;
    let mut digits_by_least_order = std::collections::BTreeMap::<i32, Vec<String>>::new();
    for significand in (1..1000_u128).filter(|significand| significand % 10 != 0) {
        let Some(zeros) = (0..20).find(|&zeros| (significand * 10_u128.pow(zeros)).is_multiple_of(modulus)) else {
            continue;
        };
        let digits: Vec<String> = significand.to_string().chars().map(String::from).collect();
        let least_order = digits.len() as i32 + zeros as i32 + divisor_shift;
        digits_by_least_order.entry(least_order).or_default().push(digits.join(r"\.?"));
    }
    let mut terms = vec![regex(format!("0[0.]*{END}"))];
    for (order, digits) in digits_by_least_order.into_iter().filter(|(order, _)| ORDERS.contains(order)) {
        let digits = regex(format!(r"(0\.0*)?({})[0.]*{END}", digits.join("|")));
        terms.push(And(vec![orders(order, *ORDERS.end()), digits]));
    }
    Concat(vec![regex("-?"), Or(terms)])
}
