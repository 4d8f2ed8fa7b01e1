//! Who may start from whose cached prefixes.

use lowbeam_plan::Images;
use std::{ops::Range, sync::Arc};

/// Keeps prompts private. How much of a prompt was cached tells its sender how much it has in common with someone
/// else's, so prefixes are shared only within a scope.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// Requests with different salts share nothing.
    pub salt: Option<Arc<str>>,
    /// Requests with different end users share only their public tokens.
    pub end_user: Option<Arc<str>>,
    /// The number of tokens at the prompt's start that are the application's own: its system prompt and its tools.
    pub public_tokens: usize,
}

/// All that tells one cached state from another of the same tokens.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// The skill that computed it, if not the base model.
    pub skill_id: Option<u64>,
    pub scope: Scope,
    /// The images in its sequence, in order. All images have the same tokens, so only these tell them apart.
    pub images: Arc<[ImageKey]>,
}

/// What the prefix cache keeps of an image, which is not its features.
#[derive(PartialEq, Eq)]
pub(crate) struct ImageKey {
    positions: Range<usize>,
    hash: [u8; 32],
}

impl ImageKey {
    pub fn of_all(images: &Images) -> Arc<[Self]> {
        images.iter().map(|image| Self { positions: image.positions.clone(), hash: image.embedding.hash }).collect()
    }
}

impl Origin {
    /// The most tokens that the two may share, or `None` if there is no limit.
    pub fn sharing_limit(&self, other: &Self) -> Option<usize> {
        let common = self.images.iter().zip(other.images.iter()).take_while(|(a, b)| a == b).count();
        let first_differing = self.images.get(common).into_iter().chain(other.images.get(common));
        first_differing.map(|image| image.positions.start).chain(self.limit_but_for_images(other)).min()
    }

    /// The limit that their skills and scopes alone set.
    pub fn limit_but_for_images(&self, other: &Self) -> Option<usize> {
        if self.skill_id != other.skill_id || self.scope.salt != other.scope.salt {
            Some(0)
        } else if self.scope.end_user != other.scope.end_user {
            Some(self.scope.public_tokens.min(other.scope.public_tokens))
        } else {
            None
        }
    }
}
