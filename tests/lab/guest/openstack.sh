# shellcheck shell=bash
# Helpers for the scripts that start OpenStack's services.

# shellcheck source=tests/lab/guest/common.sh
. /lab/guest/common.sh

release=$(</lab/share/release)
# Where Neutron and Octavia are installed, and the options that tell uWSGI so.
# shellcheck disable=SC2034 # for the scripts that source this one
if [[ $release == newest ]]; then
    prefix=/opt/openstack virtualenv=(--virtualenv /opt/openstack)
else
    prefix=/usr virtualenv=()
fi

database() { printf '[database]\nconnection = mysql+pymysql://lab:lab@127.0.0.1/%s\n' "$1"; }

credentials() {
    cat <<END
[$1]
auth_type = password
auth_url = http://$CONTROL:5000/v3
username = admin
password = admin
project_name = admin
user_domain_name = Default
project_domain_name = Default
END
}

token_checking() {
    credentials keystone_authtoken
    printf 'interface = public\nmemcached_servers = 127.0.0.1:11211\nwww_authenticate_uri = http://%s:5000\n' "$CONTROL"
}

# wsgi NAME PORT MODULE [OPTION...]: the options go to uWSGI.
wsgi() {
    service "$1" /usr/bin/uwsgi-core --plugin python3 --master --die-on-term --need-app --lazy-apps \
        --buffer-size 65535 --threads 4 --add-header Connection:close --http-socket "$CONTROL:$2" --module "${@:3}"
}

# register NAME TYPE PORT: puts a service in Keystone's catalog.
register() {
    python3 - <<END
import openstack
identity = openstack.connect().identity
service = identity.create_service(name="$1", type="$2")
identity.create_endpoint(service_id=service.id, interface="public", region_id="RegionOne", url="http://$CONTROL:$3")
END
}
