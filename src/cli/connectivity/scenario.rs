//! The objects that the connectivity test creates, and the script with which each client makes and reports its calls.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

pub const PORT: u16 = 8080;
pub const SERVICE: &str = "server";
pub const GUARDED: &str = "guarded";
/// The name of the only client that the policy admits.
pub const TRUSTED: &str = "client-0";
/// For how many seconds a call that should pass is retried.
const TIMEOUT: u32 = 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Small(SocketAddr),
    /// Downloads a megabyte, which fails if the MTU is wrong.
    Large(SocketAddr),
    Connect(SocketAddr),
    ByName,
    /// This call passes if it gets no answer.
    Denied(IpAddr),
}

impl Call {
    fn command(&self) -> String {
        let fetch =
            |host: &dyn std::fmt::Display, file| format!("timeout 8 wget -q -O /dev/null 'http://{host}/{file}'");
        match self {
            Self::Small(target) => format!("retry {}", fetch(target, "small")),
            Self::Large(target) => format!("retry {}", fetch(target, "large")),
            Self::Connect(target) => format!("retry nc -w 3 {} {} </dev/null", target.ip(), target.port()),
            Self::ByName => format!("retry {}", fetch(&SERVICE, "small")),
            Self::Denied(address) => format!("! {}", fetch(&SocketAddr::new(*address, PORT), "small")),
        }
    }
}

/// Returns a client's shell script. The script writes the number of each call that passed to the pod's termination
/// message, which can be read without `exec`.
pub fn client_script<'a>(calls: impl Iterator<Item = &'a Call>) -> String {
    let retry = format!(
        "retry() {{ end=$((`date +%s` + {TIMEOUT})); until \"$@\"; do [ `date +%s` -lt $end ] || return 1; sleep 1; done; }}\n"
    );
    let line =
        |(number, call): (usize, &Call)| format!("({} && echo {number} >>/dev/termination-log) &\n", call.command());
    [retry].into_iter().chain(calls.enumerate().map(line)).chain(["wait\n".into()]).collect()
}

pub fn has_passed(termination_message: &str, number: usize) -> bool {
    termination_message.split_whitespace().any(|word| word.parse() == Ok(number))
}

pub struct Objects<'a> {
    pub namespace: &'a str,
    pub image: &'a str,
}

impl Objects<'_> {
    fn object(&self, version: &str, kind: &str, name: &str, role: &str, spec: Value) -> Value {
        let metadata = json!({"namespace": self.namespace, "name": name, "labels": {"role": role}});
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    }

    /// Returns a pod that meets the Pod Security Standard `restricted`.
    pub fn pod(&self, name: &str, role: &str, node: &str, script: &str) -> Value {
        let container = json!({
            "name": "main",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", script],
            "volumeMounts": [{"name": "files", "mountPath": "/www"}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let spec = json!({
            "nodeName": node,
            "containers": [container],
            "volumes": [{"name": "files", "emptyDir": {}}],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "tolerations": [{"operator": "Exists"}],
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
        });
        self.object("v1", "Pod", name, role, spec)
    }

    pub fn server(&self, name: &str, role: &str, node: &str) -> Value {
        let script =
            format!("echo >/www/small; head -c 1000000 /dev/zero >/www/large; exec httpd -f -p {PORT} -h /www");
        let mut pod = self.pod(name, role, node, &script);
        pod["spec"]["containers"][0]["readinessProbe"] =
            json!({"httpGet": {"path": "/small", "port": PORT}, "periodSeconds": 1});
        pod
    }

    /// Returns the Service. It includes pods that are not ready, so that it is tested even if kubelet's probes fail.
    pub fn service(&self) -> Value {
        let spec = json!({"selector": {"role": SERVICE}, "ports": [{"port": 80, "targetPort": PORT}],
            "ipFamilyPolicy": "PreferDualStack", "publishNotReadyAddresses": true});
        self.object("v1", "Service", SERVICE, SERVICE, spec)
    }

    pub fn policy(&self) -> Value {
        let with_role = |role| json!({"matchLabels": {"role": role}});
        let spec =
            json!({"podSelector": with_role(GUARDED), "ingress": [{"from": [{"podSelector": with_role(TRUSTED)}]}]});
        self.object("networking.k8s.io/v1", "NetworkPolicy", GUARDED, GUARDED, spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_passes_only_by_its_own_number() {
        assert_eq!([0, 1, 10].map(|number| has_passed("10\n0\n", number)), [true, false, true]);
    }
}
