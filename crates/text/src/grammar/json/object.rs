//! The grammar of JSON objects.

use llguidance::derivre::RegexAst::{And, Or};
use serde_json::Value as Json;

use super::{Compiler, quoted};
use crate::{
    Result,
    grammar::lark::{PARAMETER_BITS, is_empty, not, quote, repeat},
    schema::Branch,
};

/// The order of an object's required properties. The optional ones may come anywhere, so that none is lost for being late.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::grammar) enum Order {
    /// That of the schema, as at OpenAI: users put a field for reasoning before the one for the answer.
    Listed,
    Any,
}

/// The named properties of an object, the required ones first. A parametric rule has a bit for each that has come.
pub(in crate::grammar) struct Properties<T> {
    pub members: Vec<T>,
    /// Where the schema has each of them.
    places: Vec<usize>,
    pub required: usize,
}

impl<T> Properties<T> {
    /// `compile` gives `None` for a property that no value satisfies. If that one is required, so does this.
    pub fn of(branch: &Branch, mut compile: impl FnMut(&str) -> Result<Option<T>>) -> Result<Option<Self>> {
        let mut names = branch.listed();
        let required = branch.required();
        names.extend(required.iter().filter(|name| !names.contains(name)).collect::<Vec<_>>());
        let mut found = Vec::new();
        for (place, name) in names.into_iter().enumerate() {
            let is_optional = !required.contains(&name);
            match compile(name)? {
                Some(member) => found.push((is_optional, place, member)),
                None if is_optional => {}
                None => return Ok(None),
            }
        }
        found.sort_by_key(|&(is_optional, ..)| is_optional);
        let (places, members) = found.into_iter().map(|(_, place, member)| (place, member)).unzip();
        Ok(Some(Self { members, places, required: required.len() }))
    }

    /// The Lark condition that all required properties have come.
    pub fn are_complete(&self) -> String {
        if self.required == 0 { "true".into() } else { format!("is_ones([0:{}])", self.required) }
    }

    /// The Lark condition that some property has yet to come.
    pub fn are_left(&self) -> String {
        format!("not(is_ones([0:{}]))", self.members.len())
    }
}

/// Whether an object may have properties that its schema does not name. One that lists some and is silent on others may
/// not: a model that cannot see the schema would make up its own in place of the optional ones.
fn is_open(branch: &Branch) -> bool {
    let listed = branch.listed();
    listed.is_empty()
        || ["additionalProperties", "patternProperties", "propertyNames"].into_iter().any(|keyword| branch.has(keyword))
        || branch.required().iter().any(|name| !listed.contains(name))
        || branch.counts("minProperties", "maxProperties").0 as usize > listed.len()
}

impl<'a> Compiler<'a, '_> {
    pub(super) fn object(&mut self, branch: &Branch<'a>) -> Result<Option<String>> {
        let colon = self.punctuation(':');
        let properties = Properties::of(branch, |name| {
            let value = self.value(&branch.named_property(name))?;
            Ok(value.map(|value| format!("{} {colon} {value}", self.text(name))))
        })?;
        let Some(properties) = properties else { return Ok(None) };
        let extra = self.unnamed_property(branch)?;

        // The bounds on the number of properties that are not required.
        let (least, most) = branch.counts("minProperties", "maxProperties");
        let required = properties.required as u32;
        let optional = properties.members.len() as u32 - required;
        let least = least.saturating_sub(required);
        if most.is_some_and(|most| most < required + least) || extra.is_none() && optional < least {
            return Ok(None);
        }
        let mut counts = (least, most.map(|most| most - required));
        let is_large = properties.members.len() > PARAMETER_BITS;
        // A name that the schema does not list can come twice, and is then counted twice.
        let is_mixed = optional > 0 && (extra.is_some() || is_large);
        if least > 0 && is_mixed || least > 1 && extra.is_some() {
            self.lark.unenforced.insert("minProperties");
        }
        if is_mixed {
            self.lark.unenforced.extend(most.map(|_| "maxProperties"));
            counts = (0, None);
        }

        let is_counted = extra.is_some() && counts != (0, None);
        let body = if properties.members.is_empty() || is_large || is_counted {
            self.in_sequence(&properties, extra.as_deref(), counts)
        } else {
            self.in_any_order(&properties, extra.as_deref(), counts)
        };
        Ok(Some(format!("{} {body} {}", self.punctuation('{'), self.punctuation('}'))))
    }

    /// The rule for a name that the schema does not list and its value, if there can be one.
    pub fn unnamed_property(&mut self, branch: &Branch<'a>) -> Result<Option<String>> {
        if !is_open(branch) {
            return Ok(None);
        }
        let spelling = self.spelling;
        let mut conditions = Vec::new();
        let mut allowed = Vec::new();
        for names in self.branches(&branch.keyword("propertyNames").collect::<Vec<_>>())? {
            allowed.extend(self.strings(&names, spelling));
        }
        conditions.push(Or(allowed));
        let named: Vec<_> = [branch.listed(), branch.required()].concat();
        if !named.is_empty() {
            conditions.push(not(Or(named.iter().map(|name| spelling.literal(name)).collect())));
        }

        // Each pattern has its names and values, and so do the names that match none.
        let patterns = branch.keyword("patternProperties").filter_map(Json::as_object).flat_map(|map| map.keys());
        let mut groups = Vec::new();
        let mut unmatched = Vec::new();
        for pattern in patterns {
            let names = spelling.search(pattern);
            // A name may match two patterns, and its value is then held to only one.
            if names.is_none() || !groups.is_empty() {
                self.lark.unenforced.insert("patternProperties");
            }
            unmatched.extend(names.clone().map(not));
            groups.push((Vec::from_iter(names), branch.property(None, |other| other == pattern)));
        }
        groups.push((unmatched, branch.property(None, |_| false)));

        let colon = self.punctuation(':');
        let mut alternatives = Vec::new();
        for (more_conditions, schemas) in groups {
            let Some(value) = self.value(&schemas)? else { continue };
            let names = And([conditions.clone(), more_conditions].concat());
            let is_free = !branch.has("propertyNames") && !branch.has("patternProperties");
            if is_free || !is_empty(&names) {
                alternatives.push(format!("{} {colon} {value}", self.lark.terminal(&quoted(names))));
            }
        }
        Ok((!alternatives.is_empty()).then(|| self.lark.rule(&alternatives)))
    }

    /// The named properties in their order, and then from `least` to `most` others.
    fn in_sequence(
        &mut self,
        properties: &Properties<String>,
        extra: Option<&str>,
        (least, most): (u32, Option<u32>),
    ) -> String {
        let comma = self.punctuation(',');
        // From some property on: the rule for one or more further members, and whether there may be none. No such rule
        // matches the empty text, since llguidance takes quadratic time over a chain of those.
        let mut further = extra.filter(|_| most != Some(0)).map(|extra| {
            let more = repeat(&format!("{comma} {extra}"), least.saturating_sub(1), most.map(|most| most - 1));
            self.lark.rule(&[format!("{extra} {more}")])
        });
        let mut may_end = least == 0 || further.is_none();
        let mut members: Vec<_> = properties.members.iter().enumerate().collect();
        members.sort_by_key(|&(at, _)| properties.places[at]);
        for (at, member) in members.into_iter().rev() {
            let mut alternatives = Vec::from_iter(may_end.then(|| member.clone()));
            alternatives.extend(further.as_ref().map(|further| format!("{member} {comma} {further}")));
            if at >= properties.required {
                alternatives.extend(further);
            } else {
                may_end = false;
            }
            further = Some(self.lark.rule(&alternatives));
        }
        further.map_or_else(String::new, |further| if may_end { format!("{further}?") } else { further })
    }

    /// Each named property at most once, with from `least` to `most` of the optional ones. Others may come once the
    /// required ones have: a model that cannot see the schema would otherwise never hit on those.
    fn in_any_order(
        &mut self,
        properties: &Properties<String>,
        extra: Option<&str>,
        (least, most): (u32, Option<u32>),
    ) -> String {
        let comma = self.punctuation(',');
        let member = self.lark.name();
        let rest = self.lark.name();
        let optional_bits = format!("[{}:{}]", properties.required, properties.members.len());
        let has_room = match most.filter(|&most| properties.required + (most as usize) < properties.members.len()) {
            Some(most) => format!("bit_count_lt({optional_bits}, {most})"),
            None => "true".into(),
        };
        let mut members = Vec::new();
        for (bit, property) in properties.members.iter().enumerate() {
            let is_due = match bit {
                _ if bit >= properties.required => has_room.clone(),
                1.. if self.order == Order::Listed => format!("bit_set({})", bit - 1),
                _ => "true".into(),
            };
            members.push(format!("{property} {rest}::set_bit({bit}) %if and(bit_clear({bit}), {is_due})"));
        }
        self.lark.define(&format!("{member}::_"), &members);

        let is_complete = properties.are_complete();
        let may_go_on = format!("and({}, or(not({is_complete}), {has_room}))", properties.are_left());
        let may_end = match least {
            0 => is_complete,
            _ => format!("and({is_complete}, bit_count_ge({optional_bits}, {least}))"),
        };
        let mut endings = vec![format!("{comma} {member}::_ %if {may_go_on}"), format!("{} %if {may_end}", quote(""))];
        if let Some(extra) = extra {
            let extras = self.lark.rule(&[format!("({comma} {extra})+")]);
            endings.push(format!("{extras} %if {may_end}"));
            endings.push(format!("{extras} {comma} {member}::_ %if and({may_end}, {may_go_on})"));
        }
        self.lark.define(&format!("{rest}::_"), &endings);

        let mut starts = vec![format!("{member}::0x0")];
        starts.extend(extra.filter(|_| properties.required == 0).map(|extra| format!("{extra} {rest}::0x0")));
        starts.extend((properties.required == 0 && least == 0).then(|| quote("")));
        self.lark.rule(&starts)
    }
}
