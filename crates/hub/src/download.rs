//! Brings the files of one model from the hub into a cache.

use std::{collections::BTreeSet, path::PathBuf};

use crate::{
    Error, Progress, Result, blob,
    cache::RepoCache,
    choose::{self, ModelFiles},
    client::{Client, Listing},
    name::{HubName, is_plain_path},
    options::Options,
    preview::PartlyFetched,
    tower::is_only_for_images,
};

/// A download under way, from the commit that the name's revision stood for when it began.
pub(crate) struct Download<'a> {
    client: Client<'a>,
    name: &'a HubName,
    cache: RepoCache,
    listing: Listing,
    fetched: BTreeSet<String>,
    progress: &'a mut dyn FnMut(Progress),
}

impl<'a> Download<'a> {
    /// Asks the hub for the repository's files.
    pub fn begin(
        options: &'a Options,
        name: &'a HubName,
        cache: RepoCache,
        progress: &'a mut dyn FnMut(Progress),
    ) -> Result<Self> {
        if options.offline {
            return Err(Error::new("HF_HUB_OFFLINE is set; unset it to download the model".into()));
        }
        let client = Client::new(options)?;
        let listing = client.listing(name)?;
        Ok(Self { client, name, cache, listing, fetched: BTreeSet::new(), progress })
    }

    /// Chooses the model's files, and fetches those that hold no weights.
    pub fn fetch_small_files(&mut self) -> Result<ModelFiles> {
        let on_hub = self.listing.files.clone();
        let tag = self.name.tag.clone();
        let chosen = choose::choose(&on_hub, tag.as_deref(), &mut |file| self.fetch_file(file))?;
        if let Some(file) = chosen.files.iter().find(|file| !is_plain_path(file)) {
            return Err(Error::new(format!("the hub lists the file {file:?}, whose name is not safe to save")));
        }
        for file in chosen.files.iter().filter(|file| !ModelFiles::holds_weights(file)) {
            self.fetch_file(file)?;
        }
        Ok(chosen)
    }

    /// The model, as it is once its small files have been fetched.
    pub fn partly_fetched<'b>(&'b self, files: &'b ModelFiles) -> PartlyFetched<'b> {
        PartlyFetched {
            client: &self.client,
            repo: &self.name.repo,
            commit: &self.listing.commit,
            files,
            snapshot: self.snapshot(),
        }
    }

    /// Fetches the rest of the files, and returns the path that opens the model.
    pub fn finish(mut self, chosen: &ModelFiles) -> Result<PathBuf> {
        // The tower comes first, since a download that broke off before it would look complete.
        let towers = chosen.files.iter().filter(|file| is_only_for_images(file));
        for file in towers.chain(&chosen.files) {
            self.fetch_file(file)?;
        }
        self.cache.save_ref(self.name.revision(), &self.listing.commit)?;
        Ok(chosen.path_in(&self.snapshot()))
    }

    fn snapshot(&self) -> PathBuf {
        self.cache.snapshot_path(&self.listing.commit)
    }

    /// Puts one file into the snapshot, and returns its path there.
    fn fetch_file(&mut self, file: &str) -> Result<PathBuf> {
        let Listing { commit, files } = &self.listing;
        if self.fetched.insert(file.to_owned()) {
            let remote = self.client.describe(&self.name.repo, commit, file)?;
            blob::download(&self.client, &remote, &self.cache, self.progress)?;
            // The listing is saved before any link, because it is what tells a partial snapshot from a whole one.
            self.cache.save_listing(commit, files)?;
            self.cache.link(commit, file, &remote.hash)?;
        }
        Ok(self.snapshot().join(file))
    }
}
