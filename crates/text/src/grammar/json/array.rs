//! The grammar of JSON arrays.

use super::SchemaCompiler;
use crate::{Result, grammar::lark::repeat, schema::Branch};

impl<'a> SchemaCompiler<'a, '_> {
    /// The expression for the arrays that a branch allows, if there are any.
    pub(super) fn array(&mut self, branch: &Branch<'a>) -> Result<Option<String>> {
        let mut length = branch.count_range("minItems", "maxItems");
        // The rules of the tuple's items, and of the one after those, which stands for all further ones too.
        let mut items = Vec::new();
        for index in 0..=branch.tuple_length() as u32 {
            if length.max.is_some_and(|max| index >= max) {
                break;
            }
            match self.value(&branch.item_schemas(index as usize))? {
                Some(item) => items.push(item),
                // No value fits here, so the array ends before it.
                None => length.max = Some(index),
            }
        }
        if length.is_empty() {
            return Ok(None);
        }

        // This is built from the end: `rest` is the expression for all items from some index on.
        let comma = self.punctuation(',');
        let mut rest = match items.last() {
            Some(last) => repeat(&format!("{comma} {last}"), length.after(items.len() as u32)),
            None => String::new(),
        };
        for (index, item) in items.iter().enumerate().rev() {
            let separator = if index > 0 { comma.as_str() } else { "" };
            let optional = if index as u32 >= length.min { "?" } else { "" };
            rest = self.lark.rule(&[format!("{separator} {item} {rest}")]) + optional;
        }
        Ok(Some(self.bracketed('[', &rest, ']')))
    }
}
