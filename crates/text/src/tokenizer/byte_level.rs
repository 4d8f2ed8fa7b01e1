//! The alphabet of byte-level BPE, which is GPT-2's `bytes_to_unicode`.
//!
//! A byte that is printable in Latin-1 stands for itself. The other 68 get the characters from U+0100 on, in order, so
//! that a space is `Ġ`.

/// The character of byte 0. The control codes and the space, up to byte 32, follow it.
const LOW_START: u32 = 0x100;
/// The character of byte 127. The control codes and the no-break space, up to byte 160, follow it.
const MIDDLE_START: u32 = LOW_START + 33;
/// The character of byte 173, the soft hyphen.
const SOFT_HYPHEN: u32 = MIDDLE_START + 34;

pub(super) fn byte_to_char(byte: u8) -> char {
    let code = match u32::from(byte) {
        low @ 0..=32 => LOW_START + low,
        middle @ 127..=160 => MIDDLE_START + (middle - 127),
        173 => SOFT_HYPHEN,
        printable => printable,
    };
    char::from_u32(code).unwrap_or_default()
}

fn char_to_byte(c: char) -> Option<u8> {
    match u32::from(c) {
        printable @ (33..=126 | 161..=172 | 174..=255) => Some(printable as u8),
        low @ LOW_START..MIDDLE_START => Some((low - LOW_START) as u8),
        middle @ MIDDLE_START..SOFT_HYPHEN => Some((middle - MIDDLE_START + 127) as u8),
        SOFT_HYPHEN => Some(173),
        _ => None,
    }
}

/// The bytes that a token's text spells, unless it has a character outside the alphabet.
pub(super) fn decode(text: &str) -> Option<Vec<u8>> {
    text.chars().map(char_to_byte).collect()
}
