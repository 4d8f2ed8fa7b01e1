//! Regular expressions for ranges of whole numbers.

/// Matches the numbers from `low` to `high`, written with exactly `width` decimal digits.
pub(super) fn decimal(low: u32, high: u32, width: u32) -> String {
    range(low, high, width, 10)
}

/// Like [`decimal`], in hexadecimal with letters of either case.
pub(super) fn hexadecimal(low: u32, high: u32, width: u32) -> String {
    range(low, high, width, 16)
}

/// Splits the range by its leading digit: 123 to 456 is 1 and 23 to 99, or 4 and 00 to 56, or 2 to 3 and 00 to 99.
fn range(low: u32, high: u32, width: u32, radix: u32) -> String {
    if width == 0 {
        return String::new();
    }
    // The value of a 1 in the leading digit.
    let unit = radix.pow(width - 1);
    let term = |first_digit: u32, last_digit: u32, rest_low: u32, rest_high: u32| {
        let digits: String = (first_digit..=last_digit).filter_map(|digit| char::from_digit(digit, radix)).collect();
        format!("[{digits}{}]{}", digits.to_uppercase(), range(rest_low, rest_high, width - 1, radix))
    };
    let mut first_digit = low / unit;
    let mut last_digit = high / unit;
    if first_digit == last_digit {
        return term(first_digit, last_digit, low % unit, high % unit);
    }
    let mut terms = Vec::new();
    if !low.is_multiple_of(unit) {
        terms.push(term(first_digit, first_digit, low % unit, unit - 1));
        first_digit += 1;
    }
    if high % unit != unit - 1 {
        terms.push(term(last_digit, last_digit, 0, high % unit));
        last_digit -= 1;
    }
    if first_digit <= last_digit {
        terms.push(term(first_digit, last_digit, 0, unit - 1));
    }
    format!("({})", terms.join("|"))
}
