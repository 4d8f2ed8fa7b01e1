//! Checking schemas and finished answers with the `jsonschema` crate. Call these on a deep stack: they recurse.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use jsonschema::{Draft, Keyword, ValidationError, Validator};
use serde_json::Value as Json;

use crate::{Error, Result, excerpt};

/// Through references, a small schema can make validation take exponential time.
const MAX_REFERENCES_FOLLOWED: usize = 1_000_000;
/// A keyword of our own, which stands beside each `$ref` to count it.
const METER: &str = "x-lowbeam-meter";
const REFERENCE_KEYWORDS: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

/// Fails if the schema itself is valid in no draft.
pub(crate) fn check_well_formed(schema: &Json) -> Result<()> {
    validator(schema)?;
    Ok(())
}

/// Fails unless `text` is JSON that fits the schema. The error gives the path of the first value that does not.
pub(crate) fn validate(schema: &Json, text: &str) -> Result<()> {
    let value: Json = serde_json::from_str(text).map_err(|error| Error::new(format!("it is not JSON: {error}")))?;
    let validator = validator(schema)?;
    let describe = |error: ValidationError| {
        let path = error.instance_path().to_string();
        let place = if path.is_empty() { "the top level".into() } else { excerpt(path) };
        Error::new(format!("at {place}, `{}` fails: {}", error.kind().keyword(), excerpt(&error)))
    };
    // The meter stops a validation that takes too long by unwinding.
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| validator.validate(&value).map_err(describe)));
    outcome.unwrap_or_else(|_| {
        Err(Error::new(format!("checking it follows over {MAX_REFERENCES_FOLLOWED} references; simplify the schema")))
    })
}

/// Generators mix the drafts' forms of `items` and `exclusiveMinimum`, and mostly name no draft. So a schema is read by
/// the newest draft in which it is well-formed.
fn validator(schema: &Json) -> Result<Validator> {
    let mut schema = schema.clone();
    if let Some(fields) = schema.as_object_mut() {
        fields.shift_remove("$schema");
    }
    add_meters(&mut schema);
    let followed = Arc::new(AtomicUsize::new(0));
    let build = |draft| {
        let followed = followed.clone();
        jsonschema::options()
            .offline()
            .with_draft(draft)
            .should_validate_formats(true)
            .with_keyword(METER, move |_, _, _| Ok(Box::new(Meter { followed: followed.clone() })))
            .build(&schema)
    };
    build(Draft::Draft202012).or_else(|error| {
        [Draft::Draft201909, Draft::Draft4].into_iter().find_map(|draft| build(draft).ok()).ok_or_else(|| {
            Error::new(format!("the schema is malformed: at #{}, {}", excerpt(error.instance_path()), excerpt(&error)))
        })
    })
}

/// Puts the [`METER`] keyword beside every reference.
fn add_meters(json: &mut Json) {
    match json {
        Json::Array(items) => {
            for item in items {
                add_meters(item);
            }
        }
        Json::Object(fields) => {
            for (key, value) in fields.iter_mut() {
                // These hold data, which must stay as it is.
                if key != "const" && key != "enum" {
                    add_meters(value);
                }
            }
            if REFERENCE_KEYWORDS.iter().any(|&key| fields.get(key).is_some_and(Json::is_string)) {
                fields.insert(METER.into(), true.into());
            }
        }
        _ => {}
    }
}

/// The keyword that counts references. It accepts every value.
struct Meter {
    /// All meters of a validator share this count.
    followed: Arc<AtomicUsize>,
}

impl<'i> Keyword<'i> for Meter {
    fn validate(&self, instance: &'i Json) -> Result<(), ValidationError<'i>> {
        self.is_valid(instance);
        Ok(())
    }

    fn is_valid(&self, _: &'i Json) -> bool {
        if self.followed.fetch_add(1, Ordering::Relaxed) >= MAX_REFERENCES_FOLLOWED {
            // The library has no other way to stop. Unlike `panic!`, this prints nothing.
            panic::resume_unwind(Box::new(()));
        }
        true
    }
}
