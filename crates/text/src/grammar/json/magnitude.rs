//! Regular expressions for every spelling of the positive numbers in a range.
//!
//! A positive number is `0.DIGITS × 10^order`, with a first digit that is not 0. Two numbers compare by their orders,
//! and then by their digits. A spelling's order is the position of its point plus its exponent, so for a bounded range
//! of positions, both comparisons are regular.

use std::{collections::BTreeMap, ops::RangeInclusive};

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use serde_json::Number;

use super::digits;
use crate::grammar::lark::{MATCHES_NOTHING, regex};

/// The orders of finite doubles, but for the part of the highest that overflows.
const ORDERS: RangeInclusive<i32> = -323..=308;
/// Where the point may stand in a number that has an exponent, from `0.000001e3` to `123456789e3`.
const POINT_POSITIONS: RangeInclusive<i32> = -5..=9;
const MAX_EXPONENT_DIGITS: u32 = 3;
const MAX_EXPONENT: i32 = 10_i32.pow(MAX_EXPONENT_DIGITS) - 1;
/// The most digits after the point of an integer.
pub(super) const INTEGER_DECIMALS: i32 = 17;
/// Matches whatever follows a number's digits. Another pattern that it is intersected with checks the exponent.
const ANY_EXPONENT: &str = "([eE].*)?";

/// The absolute value of a number that is not zero.
pub(super) struct Magnitude {
    order: i32,
    /// The significant digits, with no zero at either end.
    digits: String,
}

impl Magnitude {
    /// `None` for zero.
    pub fn new(number: &Number) -> Option<Self> {
        let scientific = match number.as_i128() {
            Some(integer) => format!("{:e}", integer.abs()),
            None => format!("{:e}", number.as_f64()?.abs()),
        };
        let (mantissa, exponent) = scientific.split_once('e')?;
        let digits = mantissa.replace('.', "").trim_end_matches('0').to_owned();
        (!digits.is_empty()).then_some(Self { order: exponent.parse::<i32>().ok()? + 1, digits })
    }
}

pub(super) struct MagnitudeBound {
    pub magnitude: Magnitude,
    pub is_exclusive: bool,
}

/// The side of a bound on which the allowed numbers lie.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Above,
    Below,
}

/// The positive numbers between two bounds.
pub(super) fn between(min: Option<MagnitudeBound>, max: Option<MagnitudeBound>) -> RegexAst {
    let min_order = min.as_ref().map(|bound| bound.magnitude.order);
    let max_order = max.as_ref().map(|bound| bound.magnitude.order);
    let mut terms = Vec::new();

    // Any digits will do in the orders strictly between those of the bounds.
    let first = min_order.map_or(*ORDERS.start(), |order| order + 1);
    let last = max_order.map_or(*ORDERS.end(), |order| order - 1);
    if first <= last {
        terms.push(with_order(first, last));
    }

    // In a bound's own order the digits decide. Both bounds may have the same order.
    let mut bound_orders: Vec<i32> = min_order.into_iter().chain(max_order).collect();
    bound_orders.dedup();
    for order in bound_orders {
        let mut conditions = vec![with_order(order, order)];
        for (bound, side) in [(&min, Side::Above), (&max, Side::Below)] {
            if let Some(bound) = bound
                && bound.magnitude.order == order
            {
                conditions.push(digits_on_side(bound, side));
            }
        }
        terms.push(And(conditions));
    }
    Or(terms)
}

/// The positive numbers whose order is from `first` to `last`.
fn with_order(first: i32, last: i32) -> RegexAst {
    let mut terms = vec![without_exponent(first, last)];
    for position in POINT_POSITIONS {
        let mantissa = without_exponent(position, position);
        terms.push(format!("({mantissa}){}", exponents(first - position, last - position)));
    }
    regex(terms.join("|"))
}

/// Matches the positive numbers with no exponent whose order is from `first` to `last`.
fn without_exponent(first: i32, last: i32) -> String {
    let mut terms = Vec::new();
    // From 1 on, the order is the number of digits before the point.
    if last >= 1 {
        terms.push(format!(r"[1-9][0-9]{{{},{}}}(\.[0-9]+)?", first.max(1) - 1, last - 1));
    }
    // Below 1, it is minus the number of zeros after the point.
    if first <= 0 {
        terms.push(format!(r"0\.0{{{},{}}}[1-9][0-9]*", (-last).max(0), -first));
    }
    terms.join("|")
}

/// Matches the exponents from `low` to `high`, with their letter, and perhaps with leading zeros.
fn exponents(low: i32, high: i32) -> String {
    let mut terms = Vec::new();
    for (sign, absolute) in [(r"\+?", low.max(0)..=high), ("-", (-high).max(0)..=-low)] {
        for width in 1..=MAX_EXPONENT_DIGITS {
            let first = *absolute.start();
            let last = (*absolute.end()).min(10_i32.pow(width) - 1);
            if first <= last {
                terms.push(format!("{sign}{}", digits::decimal(first as u32, last as u32, width)));
            }
        }
    }
    format!("[eE]({})", terms.join("|"))
}

/// The spellings whose significant digits lie on one side of a bound's, wherever their point is.
fn digits_on_side(bound: &MagnitudeBound, side: Side) -> RegexAst {
    let any_rest = format!("[0-9.]*{ANY_EXPONENT}");
    // This is built from the last digit back. At first it is what may follow once all of the bound's have matched.
    let mut rest = match side {
        Side::Below if bound.is_exclusive => MATCHES_NOTHING.into(),
        Side::Below => format!("[0.]*{ANY_EXPONENT}"),
        Side::Above if bound.is_exclusive => format!("[0.]*[1-9]{any_rest}"),
        Side::Above => any_rest.clone(),
    };
    for (index, digit) in bound.magnitude.digits.bytes().map(|byte| byte - b'0').enumerate().rev() {
        // The same digit leaves the decision to the rest, and any other makes it.
        let mut terms = vec![format!(r"{digit}\.?({rest})")];
        let lowest_digit = if index == 0 { 1 } else { 0 };
        if side == Side::Above && digit < 9 {
            terms.push(format!("[{}-9]{any_rest}", digit + 1));
        }
        if side == Side::Below && digit > lowest_digit {
            terms.push(format!("[{lowest_digit}-{}]{any_rest}", digit - 1));
        }
        // A number whose digits end before the bound's is below it.
        if side == Side::Below && index > 0 {
            terms.push(ANY_EXPONENT.into());
        }
        rest = terms.join("|");
    }
    regex(format!(r"(0\.0*)?({rest})"))
}

/// The spellings whose exponent leaves no digit but 0 after the point.
pub(super) fn integers() -> RegexAst {
    let zero_fraction = format!(r"(\.0{{1,{INTEGER_DECIMALS}}})?");
    // Such as `15`, `15.0` and `15e2`.
    let mut terms = vec![format!("[0-9]+{zero_fraction}({})?", exponents(0, MAX_EXPONENT))];
    // Such as `1.5e1`.
    for decimals in 1..=INTEGER_DECIMALS {
        let padding = INTEGER_DECIMALS - decimals;
        terms.push(format!(r"[0-9]+\.[0-9]{{{decimals}}}0{{0,{padding}}}{}", exponents(decimals, MAX_EXPONENT)));
    }
    // Such as `150e-1`.
    for shift in 1..*POINT_POSITIONS.end() {
        terms.push(format!("[0-9]+0{{{shift}}}{zero_fraction}{}", exponents(-shift, -shift)));
    }
    regex(terms.join("|"))
}

/// Every spelling, with either sign, of zero and of the multiples of `divisor` with at most three significant digits.
pub(super) fn short_multiples(divisor: &Magnitude) -> RegexAst {
    const MAX_SIGNIFICAND: u128 = 999;
    const MAX_ZEROS: u32 = 19;
    // The divisor is `modulus × 10^divisor_exponent`.
    let modulus: u128 = divisor.digits.parse().unwrap_or(u128::MAX);
    let divisor_exponent = divisor.order - divisor.digits.len() as i32;

    // Significant digits make a multiple once enough zeros follow them, and so from some order on.
    let mut patterns_by_min_order = BTreeMap::<i32, Vec<String>>::new();
    for significand in (1..=MAX_SIGNIFICAND).filter(|significand| significand % 10 != 0) {
        let makes_multiple = |&zeros: &u32| (significand * 10_u128.pow(zeros)).is_multiple_of(modulus);
        let Some(zeros) = (0..=MAX_ZEROS).find(makes_multiple) else { continue };
        let digits: Vec<String> = significand.to_string().chars().map(String::from).collect();
        let min_order = digits.len() as i32 + zeros as i32 + divisor_exponent;
        patterns_by_min_order.entry(min_order).or_default().push(digits.join(r"\.?"));
    }

    let mut terms = vec![regex(format!("0[0.]*{ANY_EXPONENT}"))];
    for (min_order, patterns) in patterns_by_min_order {
        if ORDERS.contains(&min_order) {
            let digits = regex(format!(r"(0\.0*)?({})[0.]*{ANY_EXPONENT}", patterns.join("|")));
            terms.push(And(vec![with_order(min_order, *ORDERS.end()), digits]));
        }
    }
    Concat(vec![regex("-?"), Or(terms)])
}
