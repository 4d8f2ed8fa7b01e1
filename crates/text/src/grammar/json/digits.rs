//! Regular expressions for ranges of whole numbers.

/// Matches the numbers from `low` to `high`, written with exactly `width` digits. Letters may have either case.
pub(super) fn range(low: u32, high: u32, width: u32, radix: u32) -> String {
    if width == 0 {
        return String::new();
    }
    let unit = radix.pow(width - 1);
    let term = |first: u32, last: u32, low: u32, high: u32| {
        let digits: String = (first..=last).filter_map(|digit| char::from_digit(digit, radix)).collect();
        format!("[{digits}{}]{}", digits.to_uppercase(), range(low, high, width - 1, radix))
    };
    let mut first = low / unit;
    let mut last = high / unit;
    if first == last {
        return term(first, last, low % unit, high % unit);
    }
    let mut terms = Vec::new();
    if !low.is_multiple_of(unit) {
        terms.push(term(first, first, low % unit, unit - 1));
        first += 1;
    }
    if high % unit != unit - 1 {
        terms.push(term(last, last, 0, high % unit));
        last -= 1;
    }
    if first <= last {
        terms.push(term(first, last, 0, unit - 1));
    }
    format!("({})", terms.join("|"))
}
