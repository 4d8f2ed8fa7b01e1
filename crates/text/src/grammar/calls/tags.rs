//! The grammar of arguments that are keys and values between [tags](ParameterTags).

use llguidance::derivre::RegexAst::{self, And, Concat};
use regex_syntax::escape;

use super::parameters::{FreeText, MAX_KEY_CHARS, ParameterFormat};
use crate::{
    grammar::lark::{Lark, regex, without},
    syntax::{ParameterTags, SPACE},
};

impl ParameterFormat for ParameterTags {
    const NOT_IN_KEYS: &[char] = &ParameterTags::NOT_IN_KEYS;

    fn key_start_pattern(&self) -> String {
        format!("{SPACE}{}", escape(self.key_start))
    }

    fn key_end_pattern(&self) -> String {
        self.after_key()
    }

    fn value_end_pattern(&self) -> String {
        format!("{SPACE}{}", escape(self.value_end))
    }

    fn call_end_pattern(&self) -> String {
        format!("{SPACE}{}", escape(self.call_end))
    }

    fn closed_strings(&self, strings: RegexAst) -> RegexAst {
        Concat(vec![And(vec![strings, without(self.value_end)]), regex(escape(self.value_end))])
    }

    fn free_text(&self, lark: &mut Lark) -> FreeText {
        FreeText { closed: lark.text_through(&escape(self.value_end)), to_next_key: None, to_call_end: None }
    }

    fn any_parameters(&self, lark: &mut Lark) -> String {
        let first_tag = lark.regex(&self.key_start_pattern());
        let key = lark.regex(&format!("{}{{1,{MAX_KEY_CHARS}}}{}", Self::key_character(), self.after_key()));
        let to_next_key = lark.text_through(&self.value_end_and(self.key_start));
        let to_call_end = lark.text_through(&self.value_end_and(self.call_end));
        let none = lark.regex(&self.call_end_pattern());
        lark.rule(&[none, format!("{first_tag} {key} ({to_next_key} {key})* {to_call_end}")])
    }
}
