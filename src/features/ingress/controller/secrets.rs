//! Reads the Secrets that the Ingresses of a class name. They are polled, because a watch would need permission to list
//! all Secrets.

use std::collections::HashMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::Pass;
use crate::api::ingress::{KeyPair, Routing, Secret, Source};
use crate::api::is_object_name;
use crate::clients::kubernetes::Error;
use crate::features::ingress::plan::certificates::{SourceContent, source_name};
use crate::features::ingress::plan::keys::bundle;

pub const REREAD_INTERVAL: Duration = Duration::from_secs(15);
const MAX_CONCURRENT_READS: usize = 8;
/// A missing Secret's certificate stays in use for this long, because many tools renew a Secret by recreating it.
const MISSING_GRACE_PERIOD: Duration = Duration::from_secs(25);

/// The last result of reading each certificate, by the name of its source.
#[derive(Default)]
pub struct SourceCache(HashMap<String, CachedSource>);

#[derive(Clone)]
struct CachedSource {
    content: SourceContent,
    at: Instant,
    /// The resource version of the Ingress or Route that names the certificate.
    version: Option<String>,
    /// When the source was last seen to exist.
    last_seen: Option<Instant>,
}

fn check(pair: &KeyPair) -> SourceContent {
    bundle(pair).map_or_else(|why| SourceContent::Unusable(why.into()), SourceContent::Valid)
}

impl Pass<'_> {
    pub(super) async fn read_certificates(&mut self) -> HashMap<String, SourceContent> {
        let sources =
            self.objects.iter().flat_map(|it| it.tls.iter().map(move |tls| (source_name(it, tls), (&**it, tls))));
        let sources = HashMap::<_, _>::from_iter(sources);
        let known = std::mem::take(&mut self.state.sources.0);
        let this = &*self;
        let readings = stream::iter(sources).map(async |(name, (routing, tls))| {
            let version = routing.object.resource_version.clone();
            let last = known.get(&name);
            let reading =
                match (last.filter(|last| last.at.elapsed() < REREAD_INTERVAL && last.version == version), &tls.source)
                {
                    (Some(fresh), _) => return (name, fresh.clone()),
                    (None, Source::Inline(pair)) => check(pair),
                    (None, Source::Secret(secret)) => this.read_secret(routing, secret).await,
                };
            let at = Instant::now();
            let is_missing = matches!(reading, SourceContent::Missing);
            let existed = if is_missing { last.and_then(|last| last.last_seen) } else { Some(at) };
            let reading = match existed.filter(|then| is_missing && then.elapsed() < MISSING_GRACE_PERIOD) {
                Some(_) => SourceContent::Unusable("it does not exist any more. Make it again".into()),
                None => reading,
            };
            (name, CachedSource { content: reading, at, version, last_seen: existed })
        });
        self.state.sources.0 = readings.buffer_unordered(MAX_CONCURRENT_READS).collect().await;
        self.state.sources.0.iter().map(|(name, known)| (name.clone(), known.content.clone())).collect()
    }

    async fn read_secret(&self, routing: &Routing, name: &str) -> SourceContent {
        // The name becomes part of a URL, and the API server validates it only when an Ingress is created.
        if !is_object_name(name) {
            return SourceContent::Missing;
        }
        match self.clients.kubernetes.get::<Secret>(&routing.key_of(name)).await {
            Ok(secret) => secret.map_or(SourceContent::Missing, |secret| check(&secret.pair)),
            Err(Error::Forbidden(_)) => SourceContent::Unusable(format!(
                "Kuryr may not read it. Run `kubectl -n {} create rolebinding kuryr-ingress \
                 --clusterrole=kuryr:ingress-secrets --serviceaccount=kube-system:kuryr-controller \
                 --group=kuryr:controllers`",
                routing.namespace()
            )),
            Err(error) => {
                SourceContent::Unusable(format!("it cannot be read. {}", error.to_string().trim_end_matches('.')))
            }
        }
    }
}
