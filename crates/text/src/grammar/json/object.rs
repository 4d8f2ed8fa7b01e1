//! The grammar of JSON objects.
//!
//! A property is *named* if `properties` or `required` lists it, and otherwise *unlisted*.

use llguidance::derivre::RegexAst::{self, And, Or};
use serde_json::Value as Json;

use super::{ObjectMarks, SchemaCompiler, Spelling};
use crate::{
    Result,
    grammar::lark::{PARAMETER_BITS, matches_nothing, not, quote, repeat},
    schema::{Branch, CountRange},
};

/// The order of an object's required properties. The optional ones may come anywhere, so that none is lost for being
/// late.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::grammar) enum PropertyOrder {
    /// The order of the schema, as at OpenAI: users put a field for reasoning before the one for the answer.
    AsListed,
    Any,
}

/// The grammars of an object's named properties. In a parametric rule, bit `n` is set once member `n` has come.
pub(in crate::grammar) struct Properties<T> {
    /// The required ones come first.
    pub members: Vec<T>,
    required_count: usize,
    /// The index in `members` of each property, in the order of the schema.
    schema_order: Vec<usize>,
}

impl<T> Properties<T> {
    /// `compile_member` gives `None` for a property that no value satisfies. An optional one is then left out, and a
    /// required one makes this `None` too.
    pub fn compile(branch: &Branch, mut compile_member: impl FnMut(&str) -> Result<Option<T>>) -> Result<Option<Self>> {
        let required_names = branch.required_names();
        let mut names = branch.property_names();
        let only_required: Vec<&str> = required_names.iter().copied().filter(|name| !names.contains(name)).collect();
        names.extend(only_required);

        let required_count = required_names.len();
        let mut members = Vec::new();
        let mut optional_members = Vec::new();
        let mut schema_order = Vec::new();
        for name in names {
            let is_required = required_names.contains(&name);
            match compile_member(name)? {
                Some(member) if is_required => {
                    schema_order.push(members.len());
                    members.push(member);
                }
                Some(member) => {
                    schema_order.push(required_count + optional_members.len());
                    optional_members.push(member);
                }
                None if is_required => return Ok(None),
                None => {}
            }
        }
        members.append(&mut optional_members);
        Ok(Some(Self { members, required_count, schema_order }))
    }

    /// The Lark condition that all required properties have come.
    pub fn all_required_seen(&self) -> String {
        if self.required_count == 0 { "true".into() } else { format!("is_ones([0:{}])", self.required_count) }
    }

    /// The Lark condition that some property has yet to come.
    pub fn some_unseen(&self) -> String {
        format!("not(is_ones([0:{}]))", self.members.len())
    }

    fn optional_count(&self) -> usize {
        self.members.len() - self.required_count
    }
}

/// Unlisted properties whose values have the same schemas.
struct UnlistedGroup<'a> {
    /// What their names must match, besides what all unlisted names must.
    name_conditions: Vec<RegexAst>,
    value_schemas: Vec<&'a Json>,
}

/// Whether an object may have unlisted properties. One that lists some and is silent on others may not: a model that
/// cannot see the schema would make up its own in place of the optional ones.
fn allows_unlisted(branch: &Branch) -> bool {
    let listed = branch.property_names();
    listed.is_empty()
        || ["additionalProperties", "patternProperties", "propertyNames"].into_iter().any(|keyword| branch.has(keyword))
        || branch.required_names().iter().any(|name| !listed.contains(name))
        || branch.count_range("minProperties", "maxProperties").min as usize > listed.len()
}

impl<'a> SchemaCompiler<'a, '_> {
    /// The expression for the objects that a branch allows, if there are any.
    pub(super) fn object(&mut self, branch: &Branch<'a>, marks: ObjectMarks) -> Result<Option<String>> {
        let colon = self.punctuation(marks.colon);
        let properties = Properties::compile(branch, |name| {
            let value = self.value(&branch.property_schemas(name))?;
            Ok(value.map(|value| format!("{} {colon} {value}", self.key_constant(name))))
        })?;
        let Some(properties) = properties else { return Ok(None) };
        let unlisted = self.unlisted_property(branch, marks.colon)?;
        let unlisted = unlisted.as_deref();

        let total = branch.count_range("minProperties", "maxProperties");
        let required_count = properties.required_count as u32;
        if total.is_empty() || total.max.is_some_and(|max| max < required_count) {
            return Ok(None);
        }
        // These are the bounds on the number of properties that are not required.
        let mut count = total.after(required_count);
        if unlisted.is_none() && properties.optional_count() < count.min as usize {
            return Ok(None);
        }

        // The grammars below count either unlisted properties, or optional ones that have a bit each.
        let exceeds_bits = properties.members.len() > PARAMETER_BITS;
        let is_uncountable = properties.optional_count() > 0 && (unlisted.is_some() || exceeds_bits);
        // An unlisted name can come twice, and is then counted twice.
        if (count.min > 0 && is_uncountable) || (count.min > 1 && unlisted.is_some()) {
            self.lark.unenforced.insert("minProperties");
        }
        if is_uncountable {
            if count.max.is_some() {
                self.lark.unenforced.insert("maxProperties");
            }
            count = CountRange::ANY;
        }

        let counts_unlisted = unlisted.is_some() && count != CountRange::ANY;
        let body = if properties.members.is_empty() || exceeds_bits || counts_unlisted {
            self.in_schema_order(&properties, unlisted, count)
        } else {
            self.in_any_order(&properties, unlisted, count)
        };
        Ok(Some(self.bracketed(marks.open, &body, marks.close)))
    }

    /// The rule for an unlisted name, the mark `colon` and a value, if there can be one.
    pub fn unlisted_property(&mut self, branch: &Branch<'a>, colon: char) -> Result<Option<String>> {
        if !allows_unlisted(branch) {
            return Ok(None);
        }
        let restricts_names = branch.has("propertyNames") || branch.has("patternProperties");
        let colon = self.punctuation(colon);
        let mut alternatives = Vec::new();
        for spelling in self.notation.key_spellings() {
            let name_conditions = self.unlisted_name_conditions(branch, spelling)?;
            for group in self.unlisted_groups(branch, spelling) {
                let Some(value) = self.value(&group.value_schemas)? else { continue };
                let names = spelling.quoted(And([name_conditions.clone(), group.name_conditions].concat()));
                if !(restricts_names && matches_nothing(&names)) {
                    alternatives.push(format!("{} {colon} {value}", self.lark.terminal(&names)));
                }
            }
        }
        Ok((!alternatives.is_empty()).then(|| self.lark.rule(&alternatives)))
    }

    /// An unlisted name must fit `propertyNames`, and differ from every named one.
    fn unlisted_name_conditions(&mut self, branch: &Branch<'a>, spelling: Spelling) -> Result<Vec<RegexAst>> {
        let name_schemas: Vec<&Json> = branch.keyword("propertyNames").collect();
        let mut allowed = Vec::new();
        for name_branch in self.branches(&name_schemas)? {
            allowed.extend(self.strings(&name_branch, spelling));
        }
        let mut conditions = vec![Or(allowed)];
        let named = [branch.property_names(), branch.required_names()].concat();
        if !named.is_empty() {
            conditions.push(not(Or(named.iter().map(|name| spelling.literal(name)).collect())));
        }
        Ok(conditions)
    }

    /// A group for each pattern of `patternProperties`, and one for the names that match none.
    fn unlisted_groups(&mut self, branch: &Branch<'a>, spelling: Spelling) -> Vec<UnlistedGroup<'a>> {
        let patterns = branch.keyword("patternProperties").filter_map(Json::as_object).flat_map(|map| map.keys());
        let mut groups = Vec::new();
        let mut matches_no_pattern = Vec::new();
        for pattern in patterns {
            let names = spelling.strings_matching(pattern);
            // A name may match two patterns, and its value is then constrained by only one.
            if names.is_none() || !groups.is_empty() {
                self.lark.unenforced.insert("patternProperties");
            }
            matches_no_pattern.extend(names.clone().map(not));
            let value_schemas = branch.unlisted_property_schemas(|other| other == pattern);
            groups.push(UnlistedGroup { name_conditions: Vec::from_iter(names), value_schemas });
        }
        let value_schemas = branch.unlisted_property_schemas(|_| false);
        groups.push(UnlistedGroup { name_conditions: matches_no_pattern, value_schemas });
        groups
    }

    /// The expression for the named properties in the schema's order, and then `unlisted_count` others.
    fn in_schema_order(
        &mut self,
        properties: &Properties<String>,
        unlisted: Option<&str>,
        unlisted_count: CountRange,
    ) -> String {
        let comma = self.punctuation(',');
        // This is built from the end. `rest` is the rule for one or more members from some property on, and `may_end`
        // says whether there may instead be none. No rule matches the empty text, since llguidance takes quadratic
        // time over a chain of those.
        let mut rest = None;
        let mut may_end = true;
        if let Some(unlisted) = unlisted
            && unlisted_count.max != Some(0)
        {
            let more = repeat(&format!("{comma} {unlisted}"), unlisted_count.after(1));
            rest = Some(self.lark.rule(&[format!("{unlisted} {more}")]));
            may_end = unlisted_count.min == 0;
        }
        for &index in properties.schema_order.iter().rev() {
            let member = &properties.members[index];
            let mut alternatives = Vec::new();
            if may_end {
                alternatives.push(member.clone());
            }
            if let Some(rest) = &rest {
                alternatives.push(format!("{member} {comma} {rest}"));
            }
            if index < properties.required_count {
                may_end = false;
            } else {
                alternatives.extend(rest);
            }
            rest = Some(self.lark.rule(&alternatives));
        }
        match rest {
            Some(rest) if may_end => format!("{rest}?"),
            Some(rest) => rest,
            None => String::new(),
        }
    }

    /// The rule for each named property at most once, with `optional_count` of the optional ones. Unlisted ones may
    /// come only once the required ones have: a model that cannot see the schema would otherwise never hit on those.
    fn in_any_order(
        &mut self,
        properties: &Properties<String>,
        unlisted: Option<&str>,
        optional_count: CountRange,
    ) -> String {
        let comma = self.punctuation(',');
        let before_member = self.lark.new_rule_name();
        let after_member = self.lark.new_rule_name();
        let required_count = properties.required_count;
        let optional_bits = format!("[{required_count}:{}]", properties.members.len());
        let has_room = match optional_count.max {
            Some(max) if (max as usize) < properties.optional_count() => {
                format!("bit_count_lt({optional_bits}, {max})")
            }
            _ => "true".into(),
        };

        let mut members = Vec::new();
        for (bit, member) in properties.members.iter().enumerate() {
            let may_come = if bit >= required_count {
                has_room.clone()
            } else if bit > 0 && self.order == PropertyOrder::AsListed {
                format!("bit_set({})", bit - 1)
            } else {
                "true".into()
            };
            members.push(format!("{member} {after_member}::set_bit({bit}) %if and(bit_clear({bit}), {may_come})"));
        }
        self.lark.define(&format!("{before_member}::_"), &members);

        let has_required = properties.all_required_seen();
        let may_continue = format!("and({}, or(not({has_required}), {has_room}))", properties.some_unseen());
        let may_end = match optional_count.min {
            0 => has_required,
            min => format!("and({has_required}, bit_count_ge({optional_bits}, {min}))"),
        };
        let nothing = quote("");
        let mut continuations =
            vec![format!("{comma} {before_member}::_ %if {may_continue}"), format!("{nothing} %if {may_end}")];
        if let Some(unlisted) = unlisted {
            let unlisted_run = self.lark.rule(&[format!("({comma} {unlisted})+")]);
            continuations.push(format!("{unlisted_run} %if {may_end}"));
            continuations.push(format!("{unlisted_run} {comma} {before_member}::_ %if and({may_end}, {may_continue})"));
        }
        self.lark.define(&format!("{after_member}::_"), &continuations);

        let mut starts = vec![format!("{before_member}::0x0")];
        if required_count == 0 {
            if let Some(unlisted) = unlisted {
                starts.push(format!("{unlisted} {after_member}::0x0"));
            }
            if optional_count.min == 0 {
                starts.push(nothing);
            }
        }
        self.lark.rule(&starts)
    }
}
