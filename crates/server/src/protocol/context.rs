//! What a route is given besides the request's JSON, and the steps that all generating routes share.

use super::{fields::Object, privacy::CacheScope, reply::Reply, settings};
use crate::{
    error::Result,
    generation::{Job, StartingJob},
    served::{NamedModel, ServedModel},
    store::ScopedStore,
};
use serde_json::Value;

/// The parser of a route that runs the model. What it returns is of use only if the request's findings have no problem.
pub type ParseFn = fn(Object, &RequestContext) -> (Job, Box<dyn Reply>);

/// A route that answers without running the model.
pub type AnswerFn = fn(Object, &RequestContext) -> Result<Value>;

/// Which model is asked, and by whom.
pub struct RequestContext<'a> {
    pub served: &'a ServedModel,
    /// The base model or the skill that the request has named.
    pub target: &'a NamedModel,
    /// A digest of the request's API key.
    pub owner: &'a str,
}

impl RequestContext<'_> {
    /// The stored replies that this request may see.
    pub(super) fn store(&self) -> ScopedStore {
        ScopedStore { store: self.served.store.clone(), owner: self.owner.to_owned() }
    }

    /// Parses a request into a job that is ready to start, or refuses it with all of its problems.
    pub fn prepare(&self, parse: ParseFn, mut request: Object) -> Result<(StartingJob, Box<dyn Reply>)> {
        let findings = request.findings.clone();
        settings::apply_defaults(&mut request, &self.served.defaults);
        let cache_scope = CacheScope::read(&mut request, self.owner);
        let (mut job, reply) = parse(request, self);
        job.options = cache_scope.apply(job.options);
        findings.check()?;
        Ok((StartingJob::new(self.served, self.target.clone(), job), reply))
    }
}
