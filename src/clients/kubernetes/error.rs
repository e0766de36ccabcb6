//! How a call to the Kubernetes API can fail.

use crate::config::Problem;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] Problem),
    #[error(
        "The Kubernetes API at {address} cannot be reached: {cause}. Check that it runs, and that [kubernetes] names \
         the right address, with http or https as it needs."
    )]
    Unreachable { address: String, cause: String },
    #[error(
        "The certificate of the Kubernetes API at {address} is refused: {flaw}. Use a name or address that the \
         certificate lists, check this machine's clock, or give the API server a new certificate."
    )]
    BadCertificate { address: String, flaw: String },
    #[error(
        "Kubernetes does not accept our credentials. Renew the token or certificate that [kubernetes] in kuryr.conf \
         names; no restart is needed."
    )]
    Unauthorized,
    #[error(
        "Kubernetes does not accept the token of node {0}. It ends when the Node is deleted, also if kubelet registers \
         that again. Run `kuryrctl bootstrap --node {0}` as an administrator, and copy the new node.kubeconfig to this \
         node. Or take the credentials out of kuryr.conf and restart the daemon, which then gets its tokens by itself."
    )]
    NodeTokenRevoked(String),
    #[error("The token of node {0} has ended, as it does when the Node is deleted. The next call asks for a new one.")]
    NodeTokenEnded(String),
    #[error(
        "Node {0} has no ServiceAccount that its kubelet may use. kuryr-controller makes one when the Node registers. \
         Check that `kubectl get nodes` shows that name, that the controller runs, and that `kuryrctl manifests` is applied."
    )]
    NoNodeAccount(String),
    #[error(
        "Kubernetes does not accept kubelet's credentials, with which this node asks for its own. Check kubelet, and \
         that [cni_daemon] kubelet_kubeconfig names the file that kubelet uses."
    )]
    KubeletUnauthorized,
    #[error("Kubernetes wants credentials. In [kubernetes], set token_file, ssl_client_crt_file or kubeconfig.")]
    Anonymous,
    #[error("Kubernetes refused: {0}. Apply `kuryrctl manifests`, and use credentials that its roles are bound to.")]
    Forbidden(String),
    /// We acted on an outdated copy of the object.
    #[error("Kubernetes reported a conflict: {0}.")]
    Conflict(String),
    #[error("Kubernetes has no such object: {0}.")]
    NotFound(String),
    #[error("Kubernetes answered {code}: {message}.")]
    Refused { code: u16, message: String },
}

impl Error {
    pub(super) fn from_status(code: u16, message: &str) -> Self {
        let message = match message.trim().trim_end_matches('.') {
            "" => "no reason given".to_owned(),
            message => message.to_owned(),
        };
        match code {
            401 => Self::Unauthorized,
            403 if message.contains("User \"system:anonymous\"") => Self::Anonymous,
            // Admission also answers 403, which no role would fix, so the message has to tell them apart.
            403 if message.contains("is forbidden: User ") => Self::Forbidden(message),
            403 if message.contains("because it is being terminated") => Self::NotFound(message),
            404 => Self::NotFound(message),
            409 => Self::Conflict(message),
            code => Self::Refused { code, message },
        }
    }

    /// Returns whether the object has changed or been deleted, or its namespace is terminating. The watch will report
    /// that shortly.
    pub fn is_outdated(&self) -> bool {
        matches!(self, Self::Conflict(_) | Self::NotFound(_))
    }
}
